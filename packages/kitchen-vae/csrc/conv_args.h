// What the convolution kernels take, and the tiles that they are compiled for.
//
// The product's rows are output pixels and its columns are filters. Its depth is (T, R, S, C), which is also
// the order of a filter in memory. Axes are numbered frame, row, column.
#pragma once

#include "kitchen/divisor.h"
#include "kitchen/hopper/tensor_map.h"
#include "kitchen/tile/matrix.h"
#include "kitchen/tile/shape.h"
#include "volume.h"

namespace kitchen::vae {

// With padding, a kernel has at most this many taps along each axis: a mask gives each a bit.
constexpr int kMostPaddedTaps = 10;

struct ConvGeometry {
  int extents[3];  // of x
  int taps[3], strides[3], before[3];
};

struct ConvOutput {
  Volume out, residual;  // the residual's data may be null, and so may the bias
  const void* bias;
  Dtype bias_dtype;
  int filters;
};

constexpr int kLongestLeapBytes = 2048;

// A run of steps along the depth during which no lane changes tap, as an addition to the digits (T, R, S,
// 16-byte chunk of C). It is a single step unless a pixel is a whole number of them.
struct Leap {
  int steps;
  int digits[4];
  Divisor radixes[4];
  i64 bytes;           // how far it moves in x without a carry
  i64 carry_bytes[4];  // and how much further when a digit overflows
};

struct ConvArgs {
  Volume x;
  ConvGeometry geometry;
  Matrix weight;
  ConvOutput output;
  Leap leap;
  Divisor out_extents[3];
  int pixels;
  unsigned depth_bytes;
  int padded;
  int first_row, tile_rows;  // this launch's share
};

// The kernels' names end in the index.
constexpr TileShape kConvTiles[] = {
    {256, 128, 64, 64, 64},
    {128, 96, 64, 64, 48},
    {64, 64, 128, 32, 32},
    {256, 32, 64, 64, 32},
};

// On Hopper a tile's pixels are a patch of one frame. A stage holds 32 channels of that patch, with the rows
// below it that up to three taps of R need, and those taps' weights.
struct PatchTile {
  static constexpr int kDepthBytes = 64, kMostTaps = 3, kWidest = 32, kThreads = 384;
  int pixels, filters, stages;

  // Whether filters are staged in the order that gives a lane runs of eight. That takes a multiple of 32.
  KITCHEN_SHARED_CODE bool shuffled() const { return filters > 32; }
  KITCHEN_SHARED_CODE int staged_pixels() const { return pixels + (kMostTaps - 1) * kWidest; }
  KITCHEN_SHARED_CODE int shared_bytes() const {
    return stages * (staged_pixels() + kMostTaps * filters) * kDepthBytes + 1024;
  }
};

constexpr PatchTile kPatchTiles[] = {{256, 128, 5}, {256, 96, 5}, {128, 128, 6}, {128, 64, 8}, {128, 32, 12}};

struct PatchArgs {
  hopper::TensorMap x, weight;
  ConvGeometry geometry;
  ConvOutput output;
  int channel_bytes;
  int stage_taps, stage_bytes;
  int out_height, out_width;
  int width_log2;                         // of a patch
  Divisor columns, across, down, frames;  // the digits of a tile's index, lowest first
  int tiles, blocks;
};

}  // namespace kitchen::vae
