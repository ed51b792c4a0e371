// The portable GEMM: the tile core on two matrices, with the common epilogue.
#pragma once

#include "halves_epilogue.h"
#include "kitchen/tile/product.h"
#include "staggered_source.h"

namespace kitchen {

template <bool Halves, class Product>
KITCHEN_DEVICE void finish(Product& product, const GemmOutput& output, int first_row, int first_column) {
  if constexpr (Halves) {
    product.finish_unrolled(HalvesEpilogue<Mma::kLaneColumns>{output}, first_row, first_column);
  } else {
    product.finish(GemmEpilogue<Mma::kLaneColumns>{output}, first_row, first_column);
  }
}

// The integer sums are scaled where they lie, and the short product goes on adding to them.
template <TileShape Shape>
KITCHEN_DEVICE void finish_with_low_rank(const TileProduct<Shape, Element::i8>& integers,
                                         const LowRankGemmArgs& args, int first_row, int first_column) {
  using Product = TileProduct<Shape, Element::bf16>;
  const LowRank& term = args.low_rank;
  Product product;
  product.start_from(integers, GemmEpilogue<Mma::kLaneColumns>{args.output}, first_row, first_column);
  MatrixSource<typename Product::LeftStaging> hidden(term.hidden, first_row, term.depth_bytes);
  MatrixSource<typename Product::RightStaging> up(term.up, first_column, term.depth_bytes);
  block_barrier();
  product.accumulate(hidden, up, hidden.steps(term.depth_bytes));
  finish<stores_only_halves(Shape, Element::i8)>(product, without_scales(args.output), first_row,
                                                 first_column);
}

template <TileShape Shape, Element E, class Format, class Args>
KITCHEN_DEVICE void gemm(const Args& args) {
  using Product = TileProduct<Shape, E>;
  const unsigned tile_columns = ceil_div(args.output.columns, Shape.columns);
  // Blocks that share a column of floats cannot be staggered, so fewer of them run together.
  const TileIndex tile = !is_integer(E) && args.stagger_mask
                             ? banded_tile<2>(block_x(), args.tile_rows, tile_columns)
                             : banded_tile(block_x(), args.tile_rows, tile_columns);
  const int first_row = args.first_row + tile.row * Shape.rows;
  const int first_column = tile.column * Shape.columns;

  const unsigned step = first_step<Shape, E>(args, first_column);
  StaggeredSource<typename Product::LeftStaging, Format> left(args.left, first_row, args.depth_bytes, step);
  StaggeredSource<typename Product::RightStaging, Format> right(args.right, first_column, args.depth_bytes,
                                                                step);
  constexpr bool kHalves = stores_only_halves(Shape, E);
  Product product;
  product.template accumulate<kHalves && Mma::kHasMatrixUnit>(left, right, left.steps(args.depth_bytes));
  if constexpr (sizeof(Args) == sizeof(GemmArgs)) {
    finish<kHalves>(product, args.output, first_row, first_column);
  } else {
    finish_with_low_rank(product, args, first_row, first_column);
  }
}

}  // namespace kitchen

#define KITCHEN_GEMM_KERNEL(name, tile, Args, ...)                              \
  KITCHEN_KERNEL(name##_##tile, kitchen::kGemmTiles[tile].threads(), 1, Args) { \
    constexpr kitchen::TileShape kShape = kitchen::kGemmTiles[tile];            \
    kitchen::gemm<kShape, __VA_ARGS__>(args);                                   \
  }

// One kernel for each of kGemmTiles but the widest, given its arguments, the element type and the operands'
// format in memory.
#define KITCHEN_GEMM_KERNELS(name, ...)     \
  KITCHEN_GEMM_KERNEL(name, 0, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 1, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 2, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 3, __VA_ARGS__) \
  KITCHEN_GEMM_KERNEL(name, 4, __VA_ARGS__)
