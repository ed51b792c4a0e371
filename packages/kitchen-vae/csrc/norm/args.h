// The arguments of the norm kernels.
#pragma once

#include "common/volume.h"
#include "kitchen/divisor.h"

namespace kitchen::vae {

constexpr int kNormThreads = 256;
// Channels for each thread, where their number allows: else one.
constexpr int kWideRun = 8;
// Pixels that a thread loads before it uses the first.
constexpr int kPixelsInFlight = 4;

// How blocks and threads share the frames. A thread keeps one run of channels, and takes every `rows`-th of
// its block's pixels. Where a pixel has more runs than a block has threads, grid y goes through them.
struct Sweep {
  int channels;
  Divisor runs;  // of one pixel, in one block
  int rows;      // pixels that a block holds side by side
  int pixels;    // of a frame
  int block_pixels;
  Divisor width, frame_blocks, frames;
  int first_block;  // of this launch
};

struct alignas(8) Moments {
  float mean;
  float deviation;  // the sum of squared distances from the mean
};

struct MomentsArgs {
  Sweep sweep;
  Volume x;
  Moments* moments;  // [frame][block][channel]
  Dtype dtype;
  int last_block;
};

struct StatsArgs {
  const Moments* moments;
  float* stats;  // [frame][group]: mean, 1 / sqrt(variance + epsilon)
  int channels, pixels, block_pixels;
  int frames;  // that one statistic spans
  Divisor frame_blocks, groups, group_channels;
  int first_block;
  float epsilon;
};

// A norm's weight or bias. Its data may be null.
struct ChannelVector {
  const u8* data;
  Dtype dtype;
  int item_elements;  // 0 if the batch shares it
};

struct AffineArgs {
  ChannelVector weight, bias;
  const float* stats;  // GroupNorm's, or null
  // From one batch item's statistics to the next's, and from one frame's.
  int item_stats, frame_stats;
  Divisor group_channels;
};

// What padding puts around a frame. kitchen_core/_ops/vae/norm_reference.py has the same values.
enum class Border : int { mirror, zeros, replicate };

struct NormArgs {
  Sweep sweep;  // of the output
  Volume x, out;
  AffineArgs affine;
  Dtype dtype;
  int frames, height, width;  // of x
  int front, top, left;
  Border border;
  int silu, replicate_frames;
  float epsilon;  // for RMS norm
};

}  // namespace kitchen::vae
