// The launchers of the 16-bit convolution. Tiles are numbered through kConvTiles, then Hopper's.
#pragma once

#include "common/tensors.h"
#include "conv/plan.h"
#include "hopper/launch.h"

namespace kitchen::vae {

// Splits a product on the tile core into launches that are short enough for a display driver.
template <class Arguments>
void launch_tiles(const Queue& queue, const char* image, const std::string& kernel, const TileShape& shape,
                  const ProductSize& size, Arguments args) {
  const i64 share = rows_per_launch(shape, size, queue.hardware());
  for (i64 first = 0; first < size.rows; first += share) {
    args.first_row = int(first);
    args.tile_rows = int(ceil_div<i64>(lesser(share, size.rows - first), shape.rows));
    const i64 blocks = args.tile_rows * ceil_div<i64>(size.columns, shape.columns);
    queue.launch({image, kernel, {blocks}, shape.threads(), shape.shared_bytes()}, args);
  }
}

// `wanted` wins if it can run this problem here.
inline int choose_conv_tile(const ConvProblem& problem, const Hardware& hardware, int wanted = -1) {
  if (wanted >= 0 && wanted < kPortableTileCount) return wanted;
  if (!hopper::fits(problem, hardware)) return choose_tile(kConvTiles, problem.size(), hardware);
  const unsigned own = wanted - kPortableTileCount;
  if (own < hopper::kTileCount && hopper::fits(problem, hopper::kPatchTiles[own])) return wanted;
  return kPortableTileCount + hopper::quickest_tile(problem, hardware);
}

struct ConvCall {
  Strided x, residual, out;
  Address weight;  // contiguous as (K, T, R, S, C)
  Typed bias;
  Axes x_shape, weight_shape, out_shape;
  Dtype dtype;
  std::array<int, 3> strides;
  std::array<int, 6> padding;  // (before, after) for each axis
  int tile;                    // -1 to choose one
};

inline void convolve(const Queue& queue, const ConvCall& call) {
  const Dtype dtype = call.dtype;
  const ConvProblem problem = {call.weight_shape, call.out_shape, call.strides,
                               dtype == Dtype::f16 ? Element::f16 : Element::bf16};
  const ProductSize size = problem.size();
  ConvArgs args = {
      .x = volume_of(call.x, dtype),
      .weight = Matrix::row_major(call.weight, int(size.columns), size.depth_bytes),
      .output = {volume_of(call.out, dtype), volume_of(call.residual, dtype), std::get<0>(call.bias),
                 std::get<1>(call.bias), int(size.columns)},
      .pixels = int(size.rows),
      .depth_bytes = unsigned(size.depth_bytes),
  };
  for (int axis = 0; axis < 3; ++axis) {
    args.geometry.extents[axis] = int(call.x_shape[2 + axis]);
    args.geometry.taps[axis] = int(call.weight_shape[2 + axis]);
    args.geometry.strides[axis] = call.strides[axis];
    args.geometry.before[axis] = call.padding[2 * axis];
    args.padded |= call.padding[2 * axis] || call.padding[2 * axis + 1];
    args.out_extents[axis] = Divisor::of(call.out_shape[2 + axis]);
  }
  const int tile = choose_conv_tile(problem, queue.hardware(), call.tile);
  if (tile >= kPortableTileCount) {
    return hopper::launch(queue, problem, dtype, tile - kPortableTileCount, args.x, args.geometry,
                          args.weight, args.output);
  }
  args.leap = plan_leap(args, int(problem.channel_bytes()), kConvTiles[tile].depth_bytes);
  launch_tiles(queue, "conv", "conv" + suffix_of(dtype) + "_" + std::to_string(tile), kConvTiles[tile], size,
               args);
}

// (tile, the output pixels of one launch), as convolve() would choose.
inline std::tuple<int, i64> plan_conv(Family family, int multiprocessors, bool is_hopper, Element element,
                                      Axes weight_shape, Axes out_shape, std::array<int, 3> strides) {
  const Hardware hardware = {family, multiprocessors, is_hopper};
  const ConvProblem problem = {weight_shape, out_shape, strides, element};
  const int tile = choose_conv_tile(problem, hardware);
  const ProductSize size = problem.size();
  return {tile, tile < kPortableTileCount ? rows_per_launch(kConvTiles[tile], size, hardware) : size.rows};
}

struct FoldCall {
  Strided weight;
  Axes shape;
  Dtype dtype;
  Address folded;
};

inline void fold_filters(const Queue& queue, const FoldCall& call) {
  const int count = int(call.shape[0] * call.shape[1] * call.shape[2]);
  const FoldArgs args = {filters_of(call.weight, call.dtype), call.folded, Divisor::of(call.shape[1]),
                         Divisor::of(call.shape[2]), count};
  queue.launch({"fold_filters", "fold_filters", {ceil_div(count, kFoldThreads)}, kFoldThreads}, args);
}

}  // namespace kitchen::vae
