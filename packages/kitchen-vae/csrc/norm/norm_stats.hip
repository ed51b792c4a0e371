// GroupNorm's statistics, in two steps: each block's moments by channel, then each frame's by group, or each
// batch item's.
//
// No sum of raw squares is formed, so a mean far from zero costs no precision. A thread measures from the
// first value that it sees, and moments are merged about their common mean. The order of all sums follows
// from the frame's shape alone.
#include "norm/sweep.h"

namespace kitchen::vae {
namespace {

template <int N>
KITCHEN_DEVICE void block_moments(const MomentsArgs& args, Dtype dtype) {
  using Run = Packed<float, N>;
  const Sweep& sweep = args.sweep;
  // Backwards: the end of x is what its producer left in the cache, and the start is what the norm reads
  // first.
  const int index = args.last_block - sweep.first_block - block_x();
  Walker<N> walker(sweep, index);
  const int block_pixels = walker.end - walker.block * sweep.block_pixels;
  const u8* frame = args.x.at(walker.item, walker.frame, 0, 0) + walker.channel * size_of(dtype);

  Run origin = {}, sum = {}, squares = {};
  float count = 0;
#pragma unroll 1
  for (bool first = true; walker.block_has_more(); first = false) {
    RawRun<N> raw[kPixelsInFlight];
    bool here[kPixelsInFlight];
#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p, walker.advance()) {
      here[p] = walker.here();
      if (here[p]) raw[p].read(dtype, frame + (walker.y * args.x.row_bytes + walker.x * args.x.pixel_bytes));
    }
    if (first) origin = raw[0].widen(dtype);
#pragma unroll
    for (int p = 0; p < kPixelsInFlight; ++p) {
      if (!here[p]) continue;
      const Run values = raw[p].widen(dtype);
      count += 1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float distance = values[i] - origin[i];
        sum[i] += distance;
        squares[i] = fma(distance, distance, squares[i]);
      }
    }
  }

  struct Shared {
    Packed<Moments, N> moments[kNormThreads];
    float counts[kNormThreads];
  };
  static KITCHEN_SHARED Shared shared;
  const float share = fast_rcp(fmax(count, 1));
  Packed<Moments, N> own;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float shift = sum[i] * share;
    own[i] = {origin[i] + shift, fma(-shift, sum[i], squares[i])};
  }
  shared.counts[thread_index()] = count;
  store(&shared.moments[thread_index()], own);
  block_barrier();

  // A thread merges one channel at a time, down the rows.
  const int runs = sweep.runs.value, rows = lesser(sweep.rows, block_pixels);
  const int first_channel = block_y() * kNormThreads * N,
            channels = lesser(runs * N, sweep.channels - first_channel);
  const float block_share = fast_rcp(float(block_pixels));
#pragma unroll 1
  for (int channel = thread_index(); channel < channels; channel += kNormThreads) {
    const auto part = [&](int row)
                          KITCHEN_INLINE { return shared.moments[row * runs + channel / N][channel % N]; };
    const float first_mean = part(0).mean;
    float shift = 0, deviation = 0;
#pragma unroll 2
    for (int row = 0; row < rows; ++row)
      shift = fma(shared.counts[row * runs], part(row).mean - first_mean, shift);
    shift *= block_share;
#pragma unroll 2
    for (int row = 0; row < rows; ++row) {
      const float distance = part(row).mean - first_mean - shift;
      deviation += fma(shared.counts[row * runs] * distance, distance, part(row).deviation);
    }
    args.moments[i64(index) * sweep.channels + first_channel + channel] = {first_mean + shift, deviation};
  }
}

KITCHEN_DEVICE float block_sum(float value, float (&waves)[kNormThreads / kWaveSize]) {
  value = reduce_lanes(value, Sum{});
  if (lane_index() == 0) waves[wave_index()] = value;
  block_barrier();
  float total = 0;
  for (const float part : waves) total += part;
  return total;
}

}  // namespace

KITCHEN_SWEEP_KERNELS(moments, block_moments, MomentsArgs)

// One block for each statistic.
KITCHEN_KERNEL(group_stats, kNormThreads, 1, StatsArgs) {
  const u32 index = args.first_block + block_x();
  u32 span = index;
  const int group_channels = args.group_channels.value,
            first_channel = args.groups.take(span) * group_channels,
            blocks = args.frames * args.frame_blocks.value;
  const Moments* parts = args.moments + i64(span) * blocks * args.channels + first_channel;
  const auto total = [&](float (&waves)[kNormThreads / kWaveSize], auto term) KITCHEN_INLINE {
    float sum = 0;
#pragma unroll 4
    for (int i = thread_index(); i < blocks * group_channels; i += kNormThreads) {
      u32 block = i;
      const int channel = args.group_channels.take(block);
      u32 frame = block;
      const int count =
          lesser(args.block_pixels, args.pixels - args.frame_blocks.take(frame) * args.block_pixels);
      sum += term(parts[i64(block) * args.channels + channel], float(count));
    }
    return block_sum(sum, waves) / (float(args.pixels) * float(args.frames * group_channels));
  };

  static KITCHEN_SHARED float waves[2][kNormThreads / kWaveSize];
  const float first_mean = parts[0].mean;
  const float shift = total(
      waves[0], [&](Moments part, float count) KITCHEN_INLINE { return count * (part.mean - first_mean); });
  const float variance = total(waves[1], [&](Moments part, float count) KITCHEN_INLINE {
    const float distance = part.mean - first_mean - shift;
    return fma(count * distance, distance, part.deviation);
  });
  if (thread_index() != 0) return;
  args.stats[2 * i64(index)] = first_mean + shift;
  // The difference turns an infinite variance into NaN, where the root alone would give plausible zeros.
  args.stats[2 * i64(index) + 1] = fast_rsqrt(fmax(variance, 0) + args.epsilon) + (variance - variance);
}

}  // namespace kitchen::vae
