// Decodes runs of a PackedMatrix: kitchen_core/_ops/quant/decoding.py.
//
// The format is a run-time value. Its branch holds only the loads and the shifting of bits, for several runs
// at once, so one kernel serves every format and its loads are still in flight together.
#pragma once

#include "kitchen/formats/fp8.h"
#include "kitchen/formats/int8.h"
#include "kitchen/packed/gguf.h"

namespace kitchen::packed {

using Values = Packed<float, kPackedRun>;

struct Place {
  u32 row, run;
};

// Calls body(Constant<packing>) for the one, from First to Last, that the matrix has.
template <Packing First, Packing Last, class Body>
KITCHEN_DEVICE void with_packing(const PackedMatrix& matrix, Body body) {
  static_for<int(Last) - int(First) + 1>([&](auto index) KITCHEN_INLINE {
    constexpr int kPacking = int(First) + decltype(index)::value;
    if (int(matrix.packing) == kPacking) body(Constant<kPacking>{});
  });
}

KITCHEN_DEVICE u32 group_of(const PackedMatrix& matrix, u32 run) {
  matrix.group_runs.take(run);
  return run;
}

KITCHEN_DEVICE float e4m3_at(const u8* address) { return Fp8<Dtype::e4m3>::decode(*address)[0]; }

KITCHEN_DEVICE float power_of_two(u32 e8m0) {
  return e8m0 == 255 ? kNan : bit_cast<float>(e8m0 ? e8m0 << 23 : 1u << 22);
}

// load_float with no branch, under which each load would wait for the one before.
KITCHEN_DEVICE float float_at(Dtype dtype, const void* base, u64 index) {
  const bool is_wide = dtype == Dtype::f32;
  const u16* const halves = static_cast<const u16*>(base) + (index << is_wide);
  const u32 low = halves[0], high = halves[is_wide];
  return dtype == Dtype::f16 ? f16_to_float(low) : bit_cast<float>(high << 16 | (is_wide ? low : 0));
}

template <Packing P>
KITCHEN_DEVICE Affine read_affine(const PackedMatrix& matrix, Place place) {
  const auto [index, run] = place;
  const u8* const row = matrix.data + u64(index) * matrix.row_bytes;
  if constexpr (P < Packing::nvfp4) {
    return read_gguf<P>(row, run);
  } else if constexpr (P < Packing::mxfp8) {
    // Twice each value, plus 16.
    const Chunk levels = {{0x13121110, 0x1c181614, 0x0d0e0f10, 0x04080a0c}};
    const Chunk codes = each_word(spread_nibbles<P == Packing::nvfp4>(row + 8 * run),
                                  [&](u32 word, int) KITCHEN_INLINE { return look_up(levels, word); });
    const float whole = matrix.extra ? *static_cast<const float*>(matrix.extra) : 1.0f;
    return centred(codes, whole * e4m3_at(matrix.scales + swizzled(index, run, matrix.scale_pitch)) * 0.5f,
                   16);
  } else if constexpr (P == Packing::mxfp8) {
    return {load<Chunk>(row + 16 * run),
            power_of_two(matrix.scales[swizzled(index, run / 2, matrix.scale_pitch)])};
  } else {
    const i64 at = u64(group_of(matrix, run)) * matrix.scale_pitch + index;
    const u32 flip = P == Packing::svdquant ? in_each_byte(8) : 0;
    const Chunk codes =
        each_word(spread_nibbles(row + 8 * run), [&](u32 word, int) KITCHEN_INLINE { return word ^ flip; });
    Affine affine = centred(codes, float_at(matrix.scale_dtype, matrix.scales, at),
                            P == Packing::svdquant_unsigned ? 0 : 8);
    if constexpr (P == Packing::awq) affine.offset += float_at(matrix.scale_dtype, matrix.extra, at);
    return affine;
  }
}

// For a format that decodes to floats: read, then `values_of` each.
template <int Count>
KITCHEN_DEVICE void read_floats(const PackedMatrix& matrix, const Place (&places)[Count],
                                Affine (&runs)[Count]) {
  with_packing<Packing::q4_0, Packing::svdquant_unsigned>(matrix, [&](auto packing) KITCHEN_INLINE {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      runs[i] = read_affine<Packing(decltype(packing)::value)>(matrix, places[i]);
  });
}

KITCHEN_DEVICE Values values_of(const PackedMatrix& matrix, const Affine& affine, u32 run) {
  Values values;
  if (matrix.packing == Packing::mxfp8) {
#pragma unroll
    for (int i = 0; i < kPackedRun; ++i)
      values[i] = Fp8<Dtype::e4m3>::decode(affine.codes[i / 4])[i % 4] * affine.scale;
  } else {
#pragma unroll
    for (int i = 0; i < kPackedRun; ++i) {
      values[i] = fma(float(affine.codes[i / 4] >> i % 4 * 8 & 0xff), affine.scale, affine.offset);
    }
  }
  if (matrix.columns) {
#pragma unroll
    for (int first = 0; first < kPackedRun; first += 8) {
      const auto terms = load_floats<8>(matrix.columns_dtype, matrix.columns, kPackedRun * run + first);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[first + i] *= matrix.packing == Packing::svdquant ? fast_rcp(terms[i]) : terms[i];
    }
  }
  return values;
}

}  // namespace kitchen::packed
