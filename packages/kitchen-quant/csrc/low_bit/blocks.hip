// The quantizers whose scales each cover a few runs: NVFP4, MXFP8, and SVDQuant's for activations.
#include "codes.h"
#include "flat.h"
#include "kitchen/formats/fp8.h"
#include "low_bit/args.h"

namespace kitchen {
namespace {

using Run = Packed<float, kFlatRun>;

struct Share {
  u32 row, run;
  bool exists, holds_values;
  Run values = {};

  KITCHEN_DEVICE explicit Share(const BlockArgs& args)
      : row(u32(first_thread_of_wave(args.grid)) + lane_index()) {
    run = args.padded_runs.take(row);
    exists = row < args.padded_rows;
    holds_values = row < args.rows && run < args.runs;
    if (holds_values) values = load_floats<kFlatRun>(args.dtype, args.x, index(args) * kFlatRun);
  }

  KITCHEN_DEVICE i64 index(const BlockArgs& args) const { return u64(row) * args.runs + run; }

  KITCHEN_DEVICE float largest() const {
    float largest = 0.0f;
#pragma unroll
    for (float value : values.values) largest = max_magnitude(largest, value);
    return largest;
  }
};

// The code of the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even one.
KITCHEN_DEVICE u32 e2m1(float x) {
  const float size = fabs(x);
  const u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                   (size >= 3.5f) + (size > 5.0f);
  return code | bit_cast<u32>(x) >> 31 << 3;
}

}  // namespace

KITCHEN_KERNEL(quantize_nvfp4, kFlatThreads, 4, BlockArgs) {
  const Share share(args);
  if (!share.exists) return;
  const float whole = *static_cast<const float*>(args.operand), largest = share.largest();
  const u32 scale =
      Fp8<Dtype::e4m3>::encode({{largest == 0.0f ? 0.0f : finite_or_nan(largest) / 6.0f / whole}});
  static_cast<u8*>(args.scales)[swizzled(share.row, share.run, args.padded_runs.value)] = u8(scale);
  if (!share.holds_values) return;
  const float step = whole * Fp8<Dtype::e4m3>::decode(scale)[0];
  Packed<u32, 2> words = {};
  if (fabs(step) > 0.0f) {
#pragma unroll
    for (int i = 0; i < kFlatRun; ++i)
      words[i / 8] |= e2m1(share.values[i] / step) << 4 * (i % 8 ^ args.variant);
  }
  store(args.codes + 8 * share.index(args), words);
}

KITCHEN_KERNEL(quantize_mxfp8, kFlatThreads, 4, BlockArgs) {
  const Share share(args);
  const float largest = reduce_lanes<2>(share.largest(), MaxMagnitude{});
  if (!share.exists) return;
  const u32 bits = bit_cast<u32>(largest / 448.0f);
  const u32 exponent = !is_finite(largest) ? 255 : bits <= 1u << 22 ? 0 : (bits + 0x7fffff) >> 23;
  if (share.run % 2 == 0) {
    static_cast<u8*>(args.scales)[swizzled(share.row, share.run / 2, args.padded_runs.value / 2)] =
        u8(exponent);
  }
  if (!share.holds_values) return;
  Chunk codes = {};
  if (exponent != 255) {
    const float inverse = bit_cast<float>((254 - exponent) << 23);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Quad steps;
#pragma unroll
      for (int i = 0; i < 4; ++i) steps[i] = share.values[4 * word + i] * inverse;
      codes[word] = Fp8<Dtype::e4m3>::encode(steps);
    }
  }
  store(args.codes + 16 * share.index(args), codes);
}

// Its rows of padding have codes too.
KITCHEN_KERNEL(quantize_svdquant, kFlatThreads, 4, BlockArgs) {
  Share share(args);
  if (share.holds_values) {
    const Run divisors = load_floats<kFlatRun>(args.operand_dtype, args.operand, share.run * kFlatRun);
#pragma unroll
    for (int i = 0; i < kFlatRun; ++i) share.values[i] /= divisors[i];
  }
  const float top = args.variant ? 15.0f : 7.0f, bottom = args.variant ? 0.0f : -7.0f;
  const float scale = nibble_scale(reduce_lanes<4>(share.largest(), MaxMagnitude{}), top);
  if (!share.exists) return;
  if (share.run % 4 == 0) {
    store_float(args.dtype, args.scales, u64(share.run / 4) * args.padded_rows + share.row,
                share.holds_values ? scale : 0.0f);
  }
  const float inverse = 1.0f / scale;
#pragma unroll
  for (float& value : share.values.values)
    value = scale == scale ? fmin(fmax(value * inverse, bottom), top) : 0.0f;
  store(args.codes + 8 * share.index(args), pack_nibbles(pack_run(share.values)));
}

}  // namespace kitchen
