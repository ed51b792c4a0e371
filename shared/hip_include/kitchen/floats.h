// Moves fp32, fp16 and bf16 data between memory and fp32 registers.
//
// The dtype is an ordinary argument. A constant one folds away; a run-time one costs a uniform branch, and
// saves compiling the kernel three times.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// Calls body(dtype) with a constant, so that all its loads can be in flight together.
template <class Body>
KITCHEN_DEVICE void with_float_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::bf16) {
    body(Dtype::bf16);
  } else if (dtype == Dtype::f16) {
    body(Dtype::f16);
  } else {
    body(Dtype::f32);
  }
}

// Half 0 (the low one) or half 1 of a word of two 16-bit numbers.
KITCHEN_DEVICE float unpack(Dtype dtype, u32 pair, int half) {
  if (dtype == Dtype::f16) return f16_to_float(u16(pair >> 16 * half));
  return bit_cast<float>(half ? pair & 0xffff0000u : pair << 16);
}

KITCHEN_DEVICE u32 pack(Dtype dtype, float low, float high) {
  return dtype == Dtype::f16 ? pack_f16(low, high) : pack_bf16(low, high);
}

KITCHEN_DEVICE float load_float(Dtype dtype, const void* base, i64 index) {
  if (dtype == Dtype::f32) return static_cast<const float*>(base)[index];
  return unpack(dtype, static_cast<const u16*>(base)[index], 0);
}

KITCHEN_DEVICE void store_float(Dtype dtype, void* base, i64 index, float value) {
  if (dtype == Dtype::f32) {
    static_cast<float*>(base)[index] = value;
  } else {
    static_cast<u16*>(base)[index] = u16(pack(dtype, value, 0.0f));
  }
}

// Widens N 16-bit numbers.
template <int N>
KITCHEN_DEVICE Packed<float, N> unpack_all(Dtype dtype, const Packed<u32, N / 2>& pairs) {
  Packed<float, N> values;
  if (dtype == Dtype::f16) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = unpack(Dtype::f16, pairs[i / 2], i % 2);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = unpack(Dtype::bf16, pairs[i / 2], i % 2);
  }
  return values;
}

template <int N>
KITCHEN_DEVICE Packed<u32, N / 2> pack_all(Dtype dtype, const Packed<float, N>& values) {
  Packed<u32, N / 2> pairs;
  if (dtype == Dtype::f16) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack_f16(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
  }
  return pairs;
}

// Elements index to index + N - 1. Their address is a multiple of their size, or of 16 bytes.
template <int N>
KITCHEN_DEVICE Packed<float, N> load_floats(Dtype dtype, const void* base, i64 index) {
  if (dtype == Dtype::f32) return load<Packed<float, N>>(static_cast<const float*>(base) + index);
  return unpack_all<N>(dtype, load<Packed<u32, N / 2>>(static_cast<const u16*>(base) + index));
}

template <int N>
KITCHEN_DEVICE void store_floats(Dtype dtype, void* base, i64 index, const Packed<float, N>& values) {
  if (dtype == Dtype::f32) {
    store(static_cast<float*>(base) + index, values);
  } else {
    store(static_cast<u16*>(base) + index, pack_all(dtype, values));
  }
}

}  // namespace kitchen
