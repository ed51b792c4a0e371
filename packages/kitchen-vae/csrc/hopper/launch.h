// The launchers of Hopper's kernels.
#pragma once

#include "common/tensors.h"
#include "hopper/plan.h"
#include "kitchen/hopper/make_tensor_map.h"

namespace kitchen::vae::hopper {

// The stride of an axis of one element means nothing, but must be valid all the same.
inline Axis axis(i64 extent, i64 bytes, int box = 1, int step = 1) {
  return {extent, extent > 1 ? bytes : 16, box, step};
}

inline TensorMap describe_weight(const Queue& queue, const Matrix& weight, const PatchTile& tile) {
  const i64 pitch = weight.row_bytes, filters = weight.rows;
  const auto map = [&](std::initializer_list<Axis> axes) {
    return make_tensor_map(queue.driver(), weight.data, pitch, PatchTile::kDepthBytes, axes);
  };
  if (!tile.shuffled()) return map({{filters, pitch, tile.filters}});
  // Row 8 j + 2 c + e of each 32 in shared memory is filter 8 c + 2 j + e.
  return map(
      {{2, pitch, 2}, {4, 8 * pitch, 4}, {4, 2 * pitch, 4}, {filters / 32, 32 * pitch, tile.filters / 32}});
}

inline void launch(const Queue& queue, const ConvProblem& problem, Dtype dtype, int tile, const Volume& x,
                   const ConvGeometry& geometry, const Matrix& weight, const ConvOutput& output,
                   const Int8Scaling& scaling = {}) {
  constexpr int kDepth = PatchTile::kDepthBytes;
  const PatchTile& shape = kPatchTiles[tile];
  const Patches patches = plan_patches(shape, problem);
  const int taps = stage_taps(problem);
  const int width = 1 << patches.width_log2, height = shape.pixels / width + taps - 1;
  const int *extents = geometry.extents, *strides = geometry.strides;
  const PatchArgs args = {
      .x = make_tensor_map(queue.driver(), x.data, problem.channel_bytes(), kDepth,
                           {axis(extents[2], x.pixel_bytes, width, strides[2]),
                            axis(extents[1], x.row_bytes, height, strides[1]),
                            axis(extents[0], x.frame_bytes), axis(problem.out[0], x.batch_bytes)}),
      .weight = describe_weight(queue, weight, shape),
      .geometry = geometry,
      .output = output,
      .scaling = scaling,
      .channel_bytes = int(problem.channel_bytes()),
      .stage_taps = taps,
      .stage_bytes = (width * height + taps * shape.filters) * kDepth,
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
  const std::string kernel = problem.element == Element::i8
                                 ? "conv_hopper_i8" + suffix_of(dtype)
                                 : "conv_hopper" + suffix_of(dtype) + "_" + std::to_string(tile);
  queue.launch({"conv_hopper", kernel, {args.blocks}, PatchTile::kThreads, shape.shared_bytes()}, args);
}

inline void quantize_image(const Queue& queue, const ImageArgs& image, Dtype dtype, i64 batch) {
  const PatchGrid& grid = image.grid;
  const int channels = image.runs.value * kQuantizerRun, groups = channels / kGroupChannels;
  const int patches = grid.down.value * grid.across.value;
  // Long blocks hide their first copy, and short ones share the work evenly.
  const i64 slot_patches = batch * patches * groups / (2 * queue.hardware().multiprocessors);
  const QuantizerArgs args = {
      .x = make_tensor_map(
          queue.driver(), image.x.data, 2 * channels, 2 * kGroupChannels,
          {axis(grid.width, image.x.pixel_bytes, grid.patch_width + 2),
           axis(grid.height, image.x.row_bytes, grid.patch_height + 2), axis(batch, image.x.batch_bytes)}),
      .affine = image.affine,
      .grid = grid,
      .codes = image.codes,
      .scales = image.scales,
      .padded_width = image.padded_width,
      .pixels = image.pixels,
      .patches = patches,
      .block_patches = int(std::clamp<i64>(slot_patches / 2, 1, 4)),
      .silu = image.silu,
  };
  const std::string kernel = "quantize_hopper" + suffix_of(dtype) + "_" + std::to_string(groups);
  queue.launch({"quantize_hopper",
                kernel,
                {i64(groups) * ceil_div(patches, args.block_patches), batch},
                kPatchThreads,
                kQuantizerSharedBytes},
               args);
}

}  // namespace kitchen::vae::hopper
