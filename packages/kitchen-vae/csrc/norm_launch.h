// The launchers of the norm kernels.
#pragma once

#include <algorithm>

#include "norm_args.h"
#include "tensors.h"

namespace kitchen::vae {

inline int run_length(i64 channels) { return channels % kWideRun == 0 ? kWideRun : 1; }

// A thread takes a whole number of rounds: at least `rounds`, and more if a frame would need over
// `most_blocks`.
inline Sweep plan_sweep(const Axes& shape, int rounds, i64 most_blocks) {
  const i64 runs = lesser<i64>(shape[1] / run_length(shape[1]), kNormThreads), rows = kNormThreads / runs;
  const i64 pixels = shape[3] * shape[4], round = rows * kPixelsInFlight;
  const i64 block_pixels = round * greater<i64>(rounds, ceil_div(pixels, round * most_blocks));
  return {int(shape[1]),
          Divisor::of(runs),
          int(rows),
          int(pixels),
          int(block_pixels),
          Divisor::of(shape[4]),
          Divisor::of(ceil_div(pixels, block_pixels)),
          Divisor::of(shape[2])};
}

// The slices of the statistics depend on the frame alone, so that they are the same for any batch or device.
inline Sweep moments_sweep(const Axes& shape) {
  const Sweep shortest = plan_sweep(shape, 1, 1 << 30);
  return plan_sweep(shape, std::clamp<int>(shortest.frame_blocks.value / 32, 1, 4), 512);
}
inline i64 moment_blocks(const Axes& shape) { return moments_sweep(shape).frame_blocks.value; }

// Splits the sweep into launches of at most 2^27 runs. That is an estimated 0.1 s on the smallest integrated
// GPU, far from a display driver's two-second watchdog.
template <class Arguments>
void launch_sweep(const Queue& queue, const char* image, const std::string& name, i64 batch, Arguments args) {
  Sweep& sweep = args.sweep;
  const int run = run_length(sweep.channels);
  const i64 slabs = ceil_div(sweep.channels / run, kNormThreads);
  const i64 blocks = batch * sweep.frames.value * sweep.frame_blocks.value;
  const i64 share = greater<i64>(1, (1 << 27) / (slabs * sweep.block_pixels * sweep.runs.value));
  const std::string kernel = name + (run == 1 ? "_any" : suffix_of(args.dtype));
  for (i64 first = 0; first < blocks; first += share) {
    sweep.first_block = int(first);
    queue.launch({image, kernel, {lesser(share, blocks - first), slabs}, kNormThreads}, args);
  }
}

// `moments` holds two floats for each frame, each of its moment_blocks() and each channel.
inline void group_stats(const Queue& queue, Strided x, Axes shape, Dtype dtype, Address moments,
                        Address stats, int groups, float epsilon) {
  const Sweep sweep = moments_sweep(shape);
  const int frame_blocks = sweep.frame_blocks.value;
  const i64 frames = shape[0] * shape[2];
  launch_sweep(queue, "norm_stats", "moments", shape[0],
               MomentsArgs{sweep, volume_of(x, dtype), moments, dtype, int(frames * frame_blocks - 1)});

  StatsArgs args = {moments,
                    stats,
                    sweep.channels,
                    sweep.pixels,
                    sweep.block_pixels,
                    frame_blocks,
                    Divisor::of(groups),
                    Divisor::of(shape[1] / groups),
                    0,
                    epsilon};
  constexpr i64 kShare = 1 << 18;
  for (i64 first = 0; first < frames * groups; first += kShare) {
    args.first_block = int(first);
    queue.launch({"norm_stats", "group_stats", {lesser(kShare, frames * groups - first)}, kNormThreads},
                 args);
  }
}

// RMS norm if `groups` is 0. `pad` is (left, right, top, bottom, front).
inline void normalize(const Queue& queue, Strided x, Axes shape, Dtype dtype, Strided out, Typed weight,
                      Typed bias, Address stats, int groups, float epsilon, std::array<int, 5> pad, bool silu,
                      bool zero_pad) {
  const auto [left, right, top, bottom, front] = pad;
  const Axes padded = {shape[0], shape[1], front + shape[2], top + shape[3] + bottom,
                       left + shape[4] + right};
  // Longer blocks spread the cost of loading the weights, once there are enough to fill the device.
  const i64 runs = padded[0] * padded[1] * padded[2] * padded[3] * padded[4] / run_length(shape[1]);
  const i64 full_rounds = runs / (kNormThreads * kPixelsInFlight * 16 * queue.hardware().multiprocessors);
  const NormArgs args = {
      .sweep = plan_sweep(padded, int(std::clamp<i64>(full_rounds, 1, 4)), 1 << 30),
      .x = volume_of(x, dtype),
      .out = volume_of(out, dtype),
      .weight = std::get<0>(weight),
      .bias = std::get<0>(bias),
      .stats = stats,
      .dtype = dtype,
      .weight_dtype = std::get<1>(weight),
      .bias_dtype = std::get<1>(bias),
      .groups = groups,
      .group_channels = Divisor::of(stats ? shape[1] / groups : 1),
      .frames = int(shape[2]),
      .height = int(shape[3]),
      .width = int(shape[4]),
      .front = front,
      .top = top,
      .left = left,
      .silu = silu,
      .zero_pad = zero_pad,
      .epsilon = epsilon,
  };
  launch_sweep(queue, "norm", groups ? "group_norm" : "rms_norm", shape[0], args);
}

}  // namespace kitchen::vae
