// What Hopper's convolution kernels take, and the tiles that they are compiled for.
#pragma once

#include "conv/args.h"
#include "int8/args.h"
#include "kitchen/hopper/tensor_map.h"

namespace kitchen::vae::hopper {

using namespace kitchen::hopper;

// A tile's pixels are a patch of one frame. A stage holds 64 bytes of each, with the rows
// below it that up to three taps of R need, and those taps' weights.
struct PatchTile {
  static constexpr int kDepthBytes = 64, kMostTaps = 3, kWidest = 32, kThreads = 384;
  int pixels, filters, stages;

  // Whether filters are staged in the order that gives a lane runs of eight. That takes a multiple of 32.
  KITCHEN_SHARED_CODE bool shuffled() const { return filters > 32; }
  KITCHEN_SHARED_CODE int staged_pixels() const { return pixels + (kMostTaps - 1) * kWidest; }
  KITCHEN_SHARED_CODE int shared_bytes() const {
    return stages * (staged_pixels() + kMostTaps * filters) * kDepthBytes + 5 * 1024;
  }
};

constexpr PatchTile kPatchTiles[] = {{256, 128, 5}, {256, 96, 5}, {128, 128, 6}, {128, 64, 8}, {128, 32, 12}};

// INT8 has only the first tile, which holds one of an Int8Image's patches.
static_assert(kPatchTiles[0].pixels == kLongestPatchSide * kLongestPatchSide);

struct PatchArgs {
  TensorMap x, weight;
  ConvGeometry geometry;
  ConvOutput output;
  Int8Scaling scaling;  // for INT8 alone
  int channel_bytes;
  int stage_taps, stage_bytes;
  int out_height, out_width;
  int width_log2;                         // of a patch
  Divisor columns, across, down, frames;  // the digits of a tile's index, lowest first
  int tiles, blocks;
};

// The image quantizer: a thread for each pixel of a patch, and a block for each group of the rotation.
constexpr int kPatchThreads = round_up((kLongestPatchSide + 2) * (kLongestPatchSide + 2), kWaveSize);
constexpr int kGroupChannels = 64, kMostBlockPatches = 8;
constexpr int kQuantizerSharedBytes = kPatchThreads * kGroupChannels * (2 * 2 + 1) + 1024;

struct QuantizerArgs {
  TensorMap x;
  AffineArgs affine;
  PatchGrid grid;
  u8* codes;
  float* scales;
  Divisor padded_width;
  int pixels;                  // of a patch with the pixels around it
  int patches, block_patches;  // of a batch item, and how many of them a block takes in turn
  int silu;
};

}  // namespace kitchen::vae::hopper
