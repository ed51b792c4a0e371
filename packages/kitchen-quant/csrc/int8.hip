// Elementwise INT8: tensorwise quantization, and out = q * scale and out = Rot(q) * scale.
#include "codes.h"
#include "flat.h"
#include "rotation.h"

namespace kitchen {

namespace {

// _NOISE_ROW in kitchen_core/_ops/quant/int8.py.
constexpr u64 kNoiseRow = 1 << 20;

// A run has one scale: where it would not, the launcher gives each thread one element.
KITCHEN_DEVICE u64 scale_index(const FlatScales& scales, u64 element) {
  return scales.count == 1 ? 0 : element / u64(scales.repeats) % u64(scales.count);
}

template <bool Stochastic>
KITCHEN_DEVICE void quantize(const Int8Args& args) {
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    const u64 index = scale_index(args.scales, share.first);
    const float scale = args.largest ? scale_for(bit_cast<float>(*args.largest)) : args.scales.data[index];
    auto x = share.read(args.dtype, args.x);
    const float reciprocal = 1.0f / scale, inverse = is_finite(reciprocal) ? reciprocal : 0.0f;
    const Noise noise(args.seed, u32(share.first / kNoiseRow));
    typename decltype(share)::Bytes codes;
    bool finite = true;
#pragma unroll
    for (int quad = 0; quad < share.kQuads; ++quad) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        finite &= is_finite(x[quad][i]);
        float steps = is_finite(x[quad][i]) ? x[quad][i] * inverse : 0.0f;
        if constexpr (Stochastic) steps = floor(steps + noise(u32(share.first % kNoiseRow) + 4 * quad + i));
        x[quad][i] = clamp_code(steps);
      }
      codes[quad] = pack_i8(x[quad]);
    }
    share.write_bytes(args.out, codes);
    if (args.largest ? share.first == 0 : !finite) args.returned[index] = args.largest ? scale : kNan;
  });
}

}  // namespace

// *largest starts at zero. Magnitudes, NaN included, order as their bits do.
KITCHEN_KERNEL(largest_magnitude, kFlatThreads, 6, Int8Args) {
  constexpr int kWaves = kFlatThreads / kWaveSize;
  static KITCHEN_SHARED float of_wave[kWaves];
  float largest = 0.0f;
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    const auto x = share.read(args.dtype, args.x);
#pragma unroll
    for (int i = 0; i < 4 * share.kQuads; ++i) largest = max_magnitude(largest, x[i / 4][i % 4]);
  });
  largest = reduce_lanes(largest, MaxMagnitude{});
  if (lane_index() == 0) of_wave[wave_index()] = largest;
  block_barrier();
  if (wave_index() != 0) return;
  largest = reduce_lanes<kWaves>(of_wave[lane_index() % kWaves], MaxMagnitude{});
  if (lane_index() == 0) atomic_max(args.largest, bit_cast<u32>(largest));
}

KITCHEN_KERNEL(quantize_tensor, kFlatThreads, 6, Int8Args) { quantize<false>(args); }
KITCHEN_KERNEL(quantize_tensor_stochastic, kFlatThreads, 6, Int8Args) { quantize<true>(args); }

KITCHEN_KERNEL(dequantize_int8, kFlatThreads, 6, Int8Args) {
  with_flat_share(args.grid, [&](auto share) KITCHEN_INLINE {
    const auto codes = share.read_bytes(args.x);
    const float scale = args.scales.data[scale_index(args.scales, share.first)];
    typename decltype(share)::Floats values;
#pragma unroll
    for (int i = 0; i < 4 * share.kQuads; ++i) {
      values[i / 4][i % 4] = unpack_code(codes[i / 4], i % 4) * scale;
    }
    share.write(args.dtype, args.out, values);
  });
}

// All of the tensor lies in runs. The rotation of integers is exact, so its order does not matter.
KITCHEN_KERNEL(dequantize_convrot, kFlatThreads, 6, Int8Args) {
  const i64 wave = first_thread_of_wave(args.grid);
  if (wave >= args.grid.runs) return;
  const FlatRun share(wave, args.grid.runs);
  const auto codes = share.read_bytes(args.x);
  const float scale = args.scales.data[scale_index(args.scales, share.first)];
  Packed<float, kFlatRun> values;
#pragma unroll
  for (int i = 0; i < kFlatRun; ++i) values[i] = unpack_code(codes[i / 4], i % 4);
  rotate_across_lanes(values, args.group_size);
#pragma unroll
  for (float& value : values.values) value *= scale;
  share.write(args.dtype, args.out, bit_cast<FlatRun::Floats>(values), (args.group_size - 1) / kFlatRun);
}

}  // namespace kitchen
