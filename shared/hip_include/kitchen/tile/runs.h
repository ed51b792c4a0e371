// For epilogues: loads and stores of a run of N neighbouring elements that may be ragged.
#pragma once

#include "kitchen/floats.h"

namespace kitchen {

// Columns `first` to `first + N - 1` of a row of `width`.
template <int N>
struct RunSpan {
  int first;
  int width;
  // The width is a multiple of N and the rows are aligned, so the run is one access or none. Uniform.
  bool whole;

  // A run as it lies in memory. Widening it later lets several loads be in flight together.
  using Raw = Packed<u32, N>;

  // Elements past the row's end are unspecified.
  KITCHEN_DEVICE Raw fetch(Dtype dtype, const void* row) const {
    Raw raw = {};
    if (dtype == Dtype::f32) {
      raw = bit_cast<Raw>(gather(static_cast<const u32*>(row)));
    } else {
      const auto pairs = bit_cast<Packed<u32, N / 2>>(gather(static_cast<const u16*>(row)));
#pragma unroll
      for (int i = 0; i < N / 2; ++i) raw[i] = pairs[i];
    }
    return raw;
  }

  static KITCHEN_DEVICE Packed<float, N> widen(Dtype dtype, const Raw& raw) {
    if (dtype == Dtype::f32) return bit_cast<Packed<float, N>>(raw);
    Packed<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = raw[i];
    return unpack_all<N>(dtype, pairs);
  }

  KITCHEN_DEVICE Packed<float, N> read(Dtype dtype, const void* row) const {
    return widen(dtype, fetch(dtype, row));
  }

  KITCHEN_DEVICE void write(Dtype dtype, void* row, const Packed<float, N>& values) const {
    if (dtype == Dtype::f32) {
      scatter(static_cast<float*>(row), values);
    } else {
      scatter(static_cast<u16*>(row), bit_cast<Packed<u16, N>>(pack_all(dtype, values)));
    }
  }

 private:
  template <class T>
  KITCHEN_DEVICE Packed<T, N> gather(const T* row) const {
    if (whole) return load<Packed<T, N>>(row + lesser(first, width - N));
    Packed<T, N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run[i] = row[lesser(first + i, width - 1)];
    return run;
  }

  template <class T>
  KITCHEN_DEVICE void scatter(T* row, const Packed<T, N>& run) const {
    if (whole) {
      if (first < width) store(row + first, run);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (first + i < width) row[first + i] = run[i];
    }
  }
};

}  // namespace kitchen
