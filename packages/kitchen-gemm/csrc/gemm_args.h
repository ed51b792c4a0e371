// What the GEMM kernels take, and the tiles that they are compiled for.
#pragma once

#include "kitchen/packed/matrix.h"
#include "kitchen/tile/matrix.h"
#include "kitchen/tile/shape.h"

namespace kitchen {

// y = sum * (row_scale[m] * column_scale[n]) + bias[n]; out = residual + y * residual_scale[n].
// Null terms are left out, and their dtype is f32. `out` and `residual` are contiguous, and of one dtype.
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
  unsigned stagger_mask;     // see staggered_source.h
};

constexpr int kStaggerBytes = 256, kStaggerColumns = 128;

// y gains hidden . up, a short product of bf16 rows, before the bias.
struct LowRank {
  Matrix hidden, up;
  unsigned depth_bytes;
};

struct LowRankGemmArgs : GemmArgs {
  LowRank low_rank;
};

// The kernels' names end in the index.
constexpr TileShape kGemmTiles[] = {
    {256, 128, 64, 64, 64}, {128, 128, 64, 64, 64},  {64, 64, 128, 32, 32},
    {32, 32, 256, 16, 16},  {128, 128, 128, 64, 32}, {256, 256, 64, 64, 64},
};
// The last is for INT8 alone, on the families of gemm_wide.hip.
constexpr int kWideTile = 5;

// Vector instructions take the matrix unit's time. So where it is quickest, tiles save them with unrolled
// code for an aligned 16-bit output, and leave any other to kAnyOutputTile.
KITCHEN_SHARED_CODE bool stores_only_halves(const TileShape& tile, Element multiplied) {
  return size_of(multiplied) == 1 && tile.wave_columns == 64;
}
constexpr int kAnyOutputTile = 4;

constexpr int kGemvThreads = 128, kGemvColumns = 2 * kGemvThreads / kWaveSize;

constexpr int kPackedGemvRows = 8;

struct PackedGemvArgs {
  Matrix left;
  PackedMatrix weight;
  GemmOutput output;
  Dtype left_dtype;  // against a weight of floats
  int left_is_nibbles;
};

// FP8 becomes fp16, and signed nibbles INT8.
enum class Narrow : int { e4m3, e5m2, i4 };

struct WidenArgs {
  Matrix codes, out;
  Narrow format;
  unsigned depth_bytes;  // of a row of codes, a multiple of 16
  unsigned blocks_across;
};

constexpr int kWidenThreads = 256, kWidenRows = 64, kWidenBytes = 128;

}  // namespace kitchen
