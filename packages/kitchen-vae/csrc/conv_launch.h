// The launcher of the convolution kernels.
#pragma once

#include "conv_plan.h"
#include "kitchen/hopper/make_tensor_map.h"
#include "tensors.h"

namespace kitchen::vae {

inline Leap plan_leap(const ConvArgs& args, int pixel_bytes, int step_bytes) {
  Leap leap = {.steps = lesser(pixel_bytes, kLongestLeapBytes) / step_bytes};
  while (leap.steps > 1 && pixel_bytes % (leap.steps * step_bytes)) --leap.steps;
  leap.steps = greater(leap.steps, 1);
  const int* taps = args.geometry.taps;
  const int radixes[] = {taps[0], taps[1], taps[2], pixel_bytes / 16};
  const i64 digit_bytes[] = {args.x.frame_bytes, args.x.row_bytes, args.x.pixel_bytes, 16};
  for (int i = 3, chunks = leap.steps * step_bytes / 16; i >= 0; chunks /= radixes[i--]) {
    leap.radixes[i] = Divisor::of(radixes[i]);
    leap.digits[i] = i ? chunks % radixes[i] : chunks;
    leap.bytes += leap.digits[i] * digit_bytes[i];
    if (i) leap.carry_bytes[i] = digit_bytes[i - 1] - radixes[i] * digit_bytes[i];
  }
  return leap;
}

inline void launch_portable(const Queue& queue, const ConvProblem& problem, Dtype dtype, int tile,
                            ConvArgs args) {
  const TileShape& shape = kConvTiles[tile];
  const ProductSize size = problem.size();
  args.leap = plan_leap(args, int(problem.channel_bytes()), shape.depth_bytes);
  for (int axis = 0; axis < 3; ++axis) args.out_extents[axis] = Divisor::of(problem.out[2 + axis]);
  const std::string kernel = "conv" + suffix_of(dtype) + "_" + std::to_string(tile);
  const i64 share = rows_per_launch(shape, size, queue.hardware());
  for (i64 first = 0; first < size.rows; first += share) {
    args.first_row = int(first);
    args.tile_rows = int(ceil_div<i64>(lesser(share, size.rows - first), shape.rows));
    const i64 blocks = args.tile_rows * ceil_div<i64>(size.columns, shape.columns);
    queue.launch({"conv", kernel, {blocks}, shape.threads(), shape.shared_bytes()}, args);
  }
}

inline hopper::TensorMap describe_weight(const Queue& queue, const ConvArgs& args, const PatchTile& tile) {
  const i64 pitch = args.depth_bytes, filters = args.weight.rows;
  const auto map = [&](std::initializer_list<hopper::Axis> axes) {
    return hopper::make_tensor_map(queue.driver(), args.weight.data, pitch, PatchTile::kDepthBytes, axes);
  };
  if (!tile.shuffled()) return map({{filters, pitch, tile.filters}});
  // Row 8 j + 2 c + e of each 32 in shared memory is filter 8 c + 2 j + e.
  return map(
      {{2, pitch, 2}, {4, 8 * pitch, 4}, {4, 2 * pitch, 4}, {filters / 32, 32 * pitch, tile.filters / 32}});
}

inline void launch_hopper(const Queue& queue, const ConvProblem& problem, Dtype dtype, int tile,
                          const ConvArgs& args) {
  constexpr int kDepth = PatchTile::kDepthBytes;
  const PatchTile& shape = kPatchTiles[tile];
  const Patches patches = plan_patches(shape, problem);
  const int stage_taps = problem.stage_taps();
  const int width = 1 << patches.width_log2, height = shape.pixels / width + stage_taps - 1;
  const auto& [extents, taps, strides, before] = args.geometry;
  // The stride of an axis of one element means nothing, but must be valid all the same.
  const auto axis = [](i64 extent, i64 bytes, int box = 1, int step = 1) {
    return hopper::Axis{extent, extent > 1 ? bytes : 16, box, step};
  };
  const PatchArgs patch_args = {
      .x = hopper::make_tensor_map(
          queue.driver(), args.x.data, problem.channel_bytes(), kDepth,
          {axis(extents[2], args.x.pixel_bytes, width, strides[2]),
           axis(extents[1], args.x.row_bytes, height, strides[1]), axis(extents[0], args.x.frame_bytes),
           axis(problem.out[0], args.x.batch_bytes)}),
      .weight = describe_weight(queue, args, shape),
      .geometry = args.geometry,
      .output = args.output,
      .channel_bytes = int(problem.channel_bytes()),
      .stage_taps = stage_taps,
      .stage_bytes = (width * height + stage_taps * shape.filters) * kDepth,
      .out_height = int(problem.out[3]),
      .out_width = int(problem.out[4]),
      .width_log2 = patches.width_log2,
      .columns = Divisor::of(patches.columns),
      .across = Divisor::of(patches.across),
      .down = Divisor::of(patches.down),
      .frames = Divisor::of(problem.out[2]),
      .tiles = int(patches.tiles),
      .blocks = int(lesser<i64>(patches.tiles, queue.hardware().multiprocessors)),
  };
  const std::string kernel = "conv_hopper" + suffix_of(dtype) + "_" + std::to_string(tile);
  queue.launch({"conv_hopper", kernel, {patch_args.blocks}, PatchTile::kThreads, shape.shared_bytes()},
               patch_args);
}

// The weight is contiguous as (K, T, R, S, C). `padding` is (before, after) for each axis, and `tile` is -1
// to choose one.
inline void convolve(const Queue& queue, Strided x, Axes x_shape, Dtype dtype, Address weight,
                     Axes weight_shape, Typed bias, Strided residual, Strided out, Axes out_shape,
                     std::array<int, 3> strides, std::array<int, 6> padding, int tile) {
  const ConvProblem problem = {weight_shape, out_shape, strides,
                               dtype == Dtype::f16 ? Element::f16 : Element::bf16};
  const ProductSize size = problem.size();
  ConvArgs args = {
      .x = volume_of(x, dtype),
      .weight = Matrix::row_major(weight, int(size.columns), size.depth_bytes),
      .output = {volume_of(out, dtype), volume_of(residual, dtype), std::get<0>(bias), std::get<1>(bias),
                 int(size.columns)},
      .pixels = int(size.rows),
      .depth_bytes = unsigned(size.depth_bytes),
  };
  for (int axis = 0; axis < 3; ++axis) {
    args.geometry.extents[axis] = int(x_shape[2 + axis]);
    args.geometry.taps[axis] = int(weight_shape[2 + axis]);
    args.geometry.strides[axis] = strides[axis];
    args.geometry.before[axis] = padding[2 * axis];
    args.padded |= padding[2 * axis] || padding[2 * axis + 1];
  }
  if (tile < 0) tile = choose_conv_tile(problem, queue.hardware());
  if (tile < kPortableTileCount) {
    launch_portable(queue, problem, dtype, tile, args);
  } else if (tile < kTileCount && problem.fits_hopper(queue.hardware()) &&
             problem.fits(kPatchTiles[tile - kPortableTileCount])) {
    launch_hopper(queue, problem, dtype, tile - kPortableTileCount, args);
  } else {
    throw std::invalid_argument("tile " + std::to_string(tile) +
                                " cannot run this convolution on this device");
  }
}

// (tile, the output pixels of one launch), as convolve() would choose.
inline std::tuple<int, i64> plan_conv(Family family, int multiprocessors, bool hopper, Axes weight_shape,
                                      Axes out_shape, std::array<int, 3> strides) {
  const Hardware hardware = {family, multiprocessors, hopper};
  const ConvProblem problem = {weight_shape, out_shape, strides};
  const int tile = choose_conv_tile(problem, hardware);
  const ProductSize size = problem.size();
  return {tile, tile < kPortableTileCount ? rows_per_launch(kConvTiles[tile], size, hardware) : size.rows};
}

}  // namespace kitchen::vae
