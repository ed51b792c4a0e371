// out = pad(silu(norm(x) * weight + bias)), for GroupNorm and for RMS norm over a pixel's channels.
//
// Threads sweep the output, and a pixel of the padding is computed again from its source. A thread keeps its
// channels, so their weights stay in registers.
#include "norm/affine.h"

namespace kitchen::vae {
namespace {

using PixelSums = Packed<float, kPixelsInFlight>;

// Where the padding comes from. `mirror` is all ones, or else zero to replicate the edge.
KITCHEN_DEVICE int source_of(int index, int extent, int mirror) {
  index = greater(index, -index & mirror);
  return lesser(index, extent - 1 + ((extent - 1 - index) & mirror));
}

// Adds up the sums of each pixel's threads: by shuffles as far as their number is a power of two, and then
// through shared memory. Calls take turns between two buffers, so one barrier is enough.
KITCHEN_DEVICE PixelSums sum_over_runs(PixelSums sums, int runs, int row, int turn) {
  static KITCHEN_SHARED PixelSums buffers[2][kNormThreads];
  const int lanes_log2 = lowest_bit(runs | kWaveSize), parts = runs >> lanes_log2;
  static_for<5>([&](auto step) KITCHEN_INLINE {
    if (step >= lanes_log2) return;
#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p) sums[p] += shuffle_xor<1 << decltype(step)::value>(sums[p]);
  });
  if (parts == 1) return sums;
  if ((thread_index() & ((1 << lanes_log2) - 1)) == 0)
    store(&buffers[turn][thread_index() >> lanes_log2], sums);
  block_barrier();
  sums = {};
  for (int part = 0; part < parts; ++part) {
    const auto more = load<PixelSums>(&buffers[turn][row * parts + part]);
#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p) sums[p] += more[p];
  }
  return sums;
}

template <int N, bool Rms>
KITCHEN_DEVICE void normalize(const NormArgs& args, Dtype dtype) {
  using Run = Packed<float, N>;
  const Sweep& sweep = args.sweep;
  Walker<N> walker(sweep, sweep.first_block + block_x());
  const int frame = source_of(walker.frame - args.front, args.frames, 0),
            channel_bytes = walker.channel * size_of(dtype);
  u8* out = args.out.at(walker.item, walker.frame, 0, 0) + channel_bytes;
  const auto target = [&](const Walker<N>& at) KITCHEN_INLINE {
    return out + (at.y * args.out.row_bytes + at.x * args.out.pixel_bytes);
  };
  if (!args.replicate_frames && frame != walker.frame - args.front) {
    for (; walker.here(); walker.advance()) write_run<N>(dtype, target(walker), {});
    return;
  }

  const u8* source = args.x.at(walker.item, frame, 0, 0) + channel_bytes;
  RawRun<N> raw[kPixelsInFlight];
  // The walker runs a round ahead, at the loads; this one follows it, at the stores.
  Walker<N> follower = walker;
  bool inside[kPixelsInFlight];
  const int mirror = -(args.border == Border::mirror);
  const auto fetch = [&]() KITCHEN_INLINE {
#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p, walker.advance()) {
      const int y = walker.y - args.top, x = walker.x - args.left;
      inside[p] = walker.here() &&
                  (args.border != Border::zeros || (u32(y) < u32(args.height) && u32(x) < u32(args.width)));
      const u32 source_y = source_of(y, args.height, mirror), source_x = source_of(x, args.width, mirror);
      raw[p] = {};
      if (inside[p])
        raw[p].read(dtype, source + (source_y * args.x.row_bytes + source_x * args.x.pixel_bytes));
    }
  };
  fetch();
  const Affine<N> affine(args.affine, !Rms && args.affine.stats, walker.item, frame, walker.channel);

#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    PixelSums squares = {};
    if constexpr (Rms) {
#pragma unroll
      for (int p = 0; p < kPixelsInFlight; ++p) {
        const Run values = raw[p].widen(dtype);
#pragma unroll
        for (int i = 0; i < N; ++i) squares[p] = fma(values[i], values[i], squares[p]);
      }
      squares = sum_over_runs(squares, sweep.runs.value, lesser(walker.row, sweep.rows - 1), turn);
    }

#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p) {
      Run values = raw[p].widen(dtype);
      if (inside[p]) {
        if constexpr (Rms) {
          // The difference turns an infinite sum into NaN, where the root alone would give plausible zeros.
          const float factor = fast_rsqrt(fma(squares[p], fast_rcp(float(sweep.channels)), args.epsilon)) +
                               (squares[p] - squares[p]);
#pragma unroll
          for (int i = 0; i < N; ++i) values[i] = fma(values[i] * factor, affine.scale[i], affine.bias[i]);
        } else if (args.affine.stats) {
          values = affine(values);
        }
        if (args.silu) {
#pragma unroll
          for (int i = 0; i < N; ++i) values[i] = silu(values[i]);
        }
      }
      if (follower.here()) write_run<N>(dtype, target(follower), values);
      follower.advance();
    }
    if (!walker.block_has_more()) return;
    fetch();
  }
}

template <int N>
KITCHEN_DEVICE void group_norm(const NormArgs& args, Dtype dtype) {
  normalize<N, false>(args, dtype);
}

template <int N>
KITCHEN_DEVICE void rms_norm(const NormArgs& args, Dtype dtype) {
  normalize<N, true>(args, dtype);
}

}  // namespace

KITCHEN_SWEEP_KERNELS(group_norm, group_norm, NormArgs)
KITCHEN_SWEEP_KERNELS(rms_norm, rms_norm, NormArgs)

}  // namespace kitchen::vae
