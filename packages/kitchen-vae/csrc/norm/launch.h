// The launchers of the norm kernels.
#pragma once

#include <algorithm>

#include "common/tensors.h"
#include "norm/args.h"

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

struct StatsCall {
  Strided x;
  Axes shape;
  Dtype dtype;
  Address moments;  // two floats for each frame, each of its moment_blocks() and each channel
  Address stats;
  int groups;
  bool across_frames;
  float epsilon;
};

inline void group_stats(const Queue& queue, const StatsCall& call) {
  const Axes& shape = call.shape;
  const Sweep sweep = moments_sweep(shape);
  const i64 frames = shape[0] * shape[2];
  launch_sweep(queue, "norm_stats", "moments", shape[0],
               MomentsArgs{sweep, volume_of(call.x, call.dtype), call.moments, call.dtype,
                           int(frames * sweep.frame_blocks.value - 1)});

  StatsArgs args = {
      .moments = call.moments,
      .stats = call.stats,
      .channels = sweep.channels,
      .pixels = sweep.pixels,
      .block_pixels = sweep.block_pixels,
      .frames = call.across_frames ? int(shape[2]) : 1,
      .frame_blocks = sweep.frame_blocks,
      .groups = Divisor::of(call.groups),
      .group_channels = Divisor::of(shape[1] / call.groups),
      .epsilon = call.epsilon,
  };
  const i64 count = frames / args.frames * call.groups, share = greater(1, (1 << 18) / args.frames);
  for (i64 first = 0; first < count; first += share) {
    args.first_block = int(first);
    queue.launch({"norm_stats", "group_stats", {lesser(share, count - first)}, kNormThreads}, args);
  }
}

// A norm's weight or bias, its dtype, and whether each batch item has its own.
using PerChannel = std::tuple<Address, Dtype, bool>;

// `frames` is 0 if they share their statistics.
inline AffineArgs affine_of(const PerChannel& weight, const PerChannel& bias, Address stats, int groups,
                            int channels, int frames) {
  const auto vector = [&](const PerChannel& given) {
    const auto& [data, dtype, by_item] = given;
    return ChannelVector{data, dtype, by_item ? channels : 0};
  };
  return {vector(weight),
          vector(bias),
          stats,
          greater(frames, 1) * groups,
          frames ? groups : 0,
          Divisor::of(stats ? channels / groups : 1)};
}

struct NormCall {
  Strided x, out;
  Axes shape;
  Dtype dtype;
  PerChannel weight, bias;
  bool rms;
  float epsilon;  // for RMS norm
  Address stats;  // for GroupNorm; null leaves the norm out
  int groups;
  bool across_frames, silu;
  std::array<int, 6> pad;  // left, right, top, bottom, front, back
  int border;
  bool replicate_frames;
};

inline void normalize(const Queue& queue, const NormCall& call) {
  const Axes& shape = call.shape;
  const auto [left, right, top, bottom, front, back] = call.pad;
  const Axes padded = {shape[0], shape[1], front + shape[2] + back, top + shape[3] + bottom,
                       left + shape[4] + right};
  // Longer blocks spread the cost of loading the weights, once there are enough to fill the device.
  const i64 runs = padded[0] * padded[1] * padded[2] * padded[3] * padded[4] / run_length(shape[1]);
  const i64 full_rounds = runs / (kNormThreads * kPixelsInFlight * 16 * queue.hardware().multiprocessors);
  const NormArgs args = {
      .sweep = plan_sweep(padded, int(std::clamp<i64>(full_rounds, 1, 4)), 1 << 30),
      .x = volume_of(call.x, call.dtype),
      .out = volume_of(call.out, call.dtype),
      .affine = affine_of(call.weight, call.bias, call.stats, call.groups, int(shape[1]),
                          call.across_frames ? 0 : int(shape[2])),
      .dtype = call.dtype,
      .frames = int(shape[2]),
      .height = int(shape[3]),
      .width = int(shape[4]),
      .front = front,
      .top = top,
      .left = left,
      .border = Border(call.border),
      .silu = call.silu,
      .replicate_frames = call.replicate_frames,
      .epsilon = call.epsilon,
  };
  launch_sweep(queue, "norm", call.rms ? "rms_norm" : "group_norm", shape[0], args);
}

}  // namespace kitchen::vae
