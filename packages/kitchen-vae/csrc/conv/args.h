// What the convolution kernels take, and the tiles that they are compiled for.
//
// The product's rows are output pixels and its columns are filters. Its depth is (T, R, S, C), which is also
// the order of a filter in memory. Axes are numbered frame, row, column.
#pragma once

#include "common/filters.h"
#include "common/volume.h"
#include "kitchen/divisor.h"
#include "kitchen/tile/matrix.h"
#include "kitchen/tile/shape.h"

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

constexpr int kFoldThreads = 256;

struct FoldArgs {
  Filters weight;
  u16* folded;  // (4, K, T, 2, 2, C)
  Divisor channels, frames;
  int count;  // K * T * C
};

}  // namespace kitchen::vae
