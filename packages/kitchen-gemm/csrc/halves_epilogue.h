// GemmEpilogue's bits in fewer instructions, for an aligned 16-bit output. It branches once for all of a
// lane's rows, and each branch holds all that depends on it.
#pragma once

#include "epilogue.h"

namespace kitchen {

template <int N>
struct HalvesEpilogue {
  using Floats = Packed<float, N>;
  using Pairs = Packed<u32, N / 2>;

  struct Row {
    i64 start;  // in bytes. A row beyond the last has the last's.
    float scale;
    bool exists;
  };

  const GemmOutput& output;

  KITCHEN_DEVICE Row row(int m) const {
    const u32 index = lesser(m, output.rows - 1);
    return {i64(u64(index) * (2u * output.columns)), GemmEpilogue<N>{output}.row(m).scale, m < output.rows};
  }

  template <class Sum, int Rows>
  KITCHEN_DEVICE void store(const Row (&rows)[Rows], int n, const Packed<Sum, N> (&sums)[Rows]) const {
    const u32 column = lesser(n, output.columns - N);
    const Floats scales = GemmEpilogue<N>{output, true}.column_scales(n);
    const Floats bias = output.bias ? load_floats<N>(output.bias_dtype, output.bias, column) : Floats{};
    Floats values[Rows];
#pragma unroll
    for (int i = 0; i < Rows * N; ++i) {
      values[i / N][i % N] = fma(float(sums[i / N][i % N]), rows[i / N].scale * scales[i % N], bias[i % N]);
    }
    if (output.residual) add_residual(values, rows, column);
    tame_nans(values);

    u8* const out = static_cast<u8*>(output.out) + 2 * column;
    const auto write = [&](auto pack) KITCHEN_INLINE {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        Pairs pairs;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) pairs[i] = pack(values[r][2 * i], values[r][2 * i + 1]);
        if (rows[r].exists && n < output.columns) kitchen::store(out + rows[r].start, pairs);
      }
    };
    if (output.dtype == Dtype::f16)
      return write([](float a, float b) KITCHEN_INLINE { return pack_f16(a, b); });
    write([](float a, float b) KITCHEN_INLINE { return pack_bf16_tame(a, b); });
  }

 private:
  template <int Rows>
  KITCHEN_DEVICE void add_residual(Floats (&values)[Rows], const Row (&rows)[Rows], u32 column) const {
    Pairs raw[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      raw[r] = load<Pairs>(static_cast<const u8*>(output.residual) + 2 * column + rows[r].start);
    }
    Floats gate;
#pragma unroll
    for (int i = 0; i < N; ++i) gate[i] = 1.0f;
    if (output.residual_scale)
      gate = load_floats<N>(output.residual_scale_dtype, output.residual_scale, column);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const Floats base = unpack_all<N>(output.dtype, raw[r]);
#pragma unroll
      for (int i = 0; i < N; ++i) values[r][i] = fma(values[r][i], gate[i], base[i]);
    }
  }

  // NaNs are rare, so the wave looks for one two values at a time, and mends them off the main path.
  template <int Rows>
  KITCHEN_DEVICE void tame_nans(Floats (&values)[Rows]) const {
    u32 lanes_with_nan = 0;
#pragma unroll
    for (int i = 0; i < Rows * N; i += 2) {
      const float a = values[i / N][i % N], b = values[i / N][i % N + 1];
      lanes_with_nan |= ballot(a != a || b != b);
    }
    if (!(lanes_with_nan & -u32(output.dtype == Dtype::bf16))) return;
#pragma unroll
    for (int i = 0; i < Rows * N; ++i) {
      float& x = values[i / N][i % N];
      x = settled(x != x ? bit_cast<float>(0x7fff0000u) : x);
    }
  }
};

}  // namespace kitchen
