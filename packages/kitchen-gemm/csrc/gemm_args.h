// What the GEMM kernels take, and the tiles that they are compiled for.
#pragma once

#include "kitchen/tile/matrix.h"
#include "kitchen/tile/shape.h"

namespace kitchen {

// y = sum * (row_scale[m] * column_scale[n]) + bias[n]; out = residual + y * residual_scale[n].
// Null terms are left out. `out` and `residual` are contiguous, and of one dtype.
struct GemmOutput {
  void* out;
  const float* row_scale;  // null with column_scale; integer sums are then stored as they are, as int32
  const float* column_scale;
  const void* bias;
  const void* residual;
  const void* residual_scale;
  int rows, columns;
  Dtype dtype, bias_dtype, residual_scale_dtype;
  // Flags are whole words: before gfx12 a scalar load cannot fetch less.
  int scale_each_row, scale_each_column;  // otherwise one value serves all
  int aligned;                            // every pointer to 16 bytes, and `columns` to 8
};

struct GemmArgs {
  Matrix left, right;
  GemmOutput output;
  unsigned depth_bytes;      // a multiple of 16
  int first_row, tile_rows;  // this launch's share
};

// Large to small. The kernels' names end in the index.
constexpr TileShape kGemmTiles[] = {
    {256, 128, 64, 64, 64},
    {128, 128, 64, 64, 64},
    {64, 64, 128, 32, 32},
    {32, 32, 256, 16, 16},
};

constexpr int kGemvThreads = 128, kGemvColumns = 2 * kGemvThreads / kWaveSize;

}  // namespace kitchen
