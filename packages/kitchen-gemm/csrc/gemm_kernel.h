// out[m][n] = epilogue(left[m][:] . right[n][:]) on the tile core. A block owns one tile.
#pragma once

#include "epilogue.h"
#include "kitchen/tile/matrix_source.h"
#include "kitchen/tile/product.h"

namespace kitchen {

template <TileShape Shape, Element E, class Format>
KITCHEN_DEVICE void gemm(const GemmArgs& args) {
  using Product = TileProduct<Shape, E>;
  const TileIndex tile = banded_tile(block_x(), args.tile_rows, ceil_div(args.right.rows, Shape.columns));
  const int first_row = args.first_row + tile.row * Shape.rows;
  const int first_column = tile.column * Shape.columns;

  MatrixSource<typename Product::LeftStaging, Format> left(args.left, first_row, args.depth_bytes);
  MatrixSource<typename Product::RightStaging, Format> right(args.right, first_column, args.depth_bytes);
  Product product;
  product.accumulate(left, right, left.steps(args.depth_bytes));
  product.finish(GemmEpilogue<Mma::kLaneColumns>{args.output}, first_row, first_column);
}

}  // namespace kitchen

#define KITCHEN_GEMM_KERNEL(name, tile, ...)                                                 \
  KITCHEN_KERNEL(name##_##tile, kitchen::kGemmTiles[tile].threads(), 1, kitchen::GemmArgs) { \
    constexpr kitchen::TileShape kShape = kitchen::kGemmTiles[tile];                         \
    kitchen::gemm<kShape, __VA_ARGS__>(args);                                                \
  }

// One kernel for each of kGemmTiles, given the element type and the operands' format in memory.
#define KITCHEN_GEMM_KERNELS(name, ...)     \
  KITCHEN_GEMM_KERNEL(name, 0, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 1, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 2, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 3, __VA_ARGS__)
