// The launchers of the INT8 convolution and its quantizers. Tiles are numbered through kInt8Tiles, then
// Hopper's.
#pragma once

#include "conv/launch.h"
#include "int8/args.h"
#include "norm/launch.h"

namespace kitchen::vae {

constexpr int kInt8TileCount = std::size(kInt8Tiles);

using CodesShape = std::array<i64, 6>;

inline PatchGrid grid_of(const CodesShape& shape, int height, int width) {
  return {Divisor::of(shape[1]), Divisor::of(shape[2]), int(shape[3] - 2), int(shape[4] - 2), height, width};
}

struct ImageCall {
  Strided x;
  Dtype dtype;
  int height, width;
  PerChannel weight, bias;
  Address stats;  // null leaves the norm out
  int groups;
  bool silu;
  Address codes, scales;
  CodesShape codes_shape;
  Address maxima;  // kMostPatchParts floats a patch
  int parts;       // 0 to choose
};

inline void quantize_image(const Queue& queue, const ImageCall& call) {
  const CodesShape& shape = call.codes_shape;
  const i64 patches = shape[0] * shape[1] * shape[2];
  const int channels = int(shape[5]), pixels = int(shape[3] * shape[4]);
  const int runs = channels / kQuantizerRun, rows = kImageThreads / runs;
  // Enough for two blocks on each multiprocessor, of a few rounds each.
  const i64 wanted = call.parts
                         ? call.parts
                         : lesser<i64>(2 * queue.hardware().multiprocessors / patches, pixels / (4 * rows));
  const int part_pixels = ceil_div(pixels, int(std::clamp<i64>(wanted, 1, kMostPatchParts)));
  const int parts = ceil_div(pixels, part_pixels);
  ImageArgs args = {
      .x = volume_of(call.x, call.dtype),
      .affine = affine_of(call.weight, call.bias, call.stats, call.groups, channels, 0),
      .grid = grid_of(shape, call.height, call.width),
      .codes = call.codes,
      .scales = call.scales,
      .maxima = call.maxima,
      .runs = Divisor::of(runs),
      .padded_width = Divisor::of(shape[4]),
      .parts = Divisor::of(parts),
      .rows = rows,
      .pixels = pixels,
      .part_pixels = part_pixels,
      .silu = call.silu,
  };
  if (!call.parts && hopper::quantizes(shape[0], channels, call.dtype, queue.hardware())) {
    return hopper::quantize_image(queue, args, call.dtype, shape[0]);
  }
  // As long as a launch of the norms.
  const i64 blocks = patches * parts, share = (1 << 29) / (part_pixels * channels);
  for (int pass = 0; pass < lesser(parts, 2); ++pass) {
    args.measure = pass == 0, args.encode = pass == 1 || parts == 1;
    for (i64 first = 0; first < blocks; first += share) {
      args.first_block = int(first);
      queue.launch({"quantize_conv",
                    "quantize_image" + suffix_of(call.dtype),
                    {lesser(share, blocks - first)},
                    kImageThreads},
                   args);
    }
  }
}

struct FilterCall {
  Strided weight;
  Dtype dtype;
  int filters, channels;
  bool upsample;
  Address codes, scales;
};

inline void quantize_filters(const Queue& queue, const FilterCall& call) {
  const FilterArgs args = {filters_of(call.weight, call.dtype),
                           call.codes,
                           call.scales,
                           call.filters,
                           call.channels,
                           call.upsample};
  queue.launch({"quantize_conv", "quantize_filters", {call.filters, call.upsample ? 4 : 1}, kFilterThreads},
               args);
}

// Each patch is a batch item, which a filter of `side` x `side` taps convolves without padding.
inline ConvProblem int8_problem(const CodesShape& shape, int filters, int side) {
  return {{filters, shape[5], 1, side, side},
          {shape[0] * shape[1] * shape[2], filters, 1, shape[3] - 2, shape[4] - 2},
          {1, 1, 1},
          Element::i8};
}

// `wanted` wins if it can run this problem here.
inline int choose_int8_tile(const ConvProblem& problem, Dtype dtype, const Hardware& hardware,
                            int wanted = -1) {
  if (wanted >= 0 && wanted < kInt8TileCount) return wanted;
  if (hopper::takes_int8(problem, dtype, hardware) &&
      (wanted >= 0 || hopper::pays_for_int8(problem, hardware))) {
    return kInt8TileCount;
  }
  return choose_tile(kInt8Tiles, problem.size(), hardware);
}

struct Int8ConvCall {
  Address codes, scales, weight, weight_scales;  // all contiguous
  CodesShape codes_shape;
  int height, width, filters;
  int side;   // 3, or 2 for a phase of an upsampling
  int phase;  // 2 * (row % 2) + column % 2
  Typed bias;
  Strided residual, out;
  Dtype dtype;
  int tile;  // -1 to choose one
};

inline void convolve_int8(const Queue& queue, const Int8ConvCall& call) {
  const CodesShape& shape = call.codes_shape;
  const ConvProblem problem = int8_problem(shape, call.filters, call.side);
  const ProductSize size = problem.size();
  const int top = call.phase / 2, left = call.phase % 2;
  const u32 pixel_bytes = u32(shape[5]), row_bytes = u32(shape[4] * pixel_bytes);
  const Int8ConvArgs args = {
      .codes = call.codes + (top * row_bytes + left * pixel_bytes),
      .patch_bytes = u32(shape[3] * row_bytes),
      .row_bytes = row_bytes,
      .pixel_bytes = pixel_bytes,
      .window_bytes = call.side * pixel_bytes,
      .patch_height = Divisor::of(shape[3] - 2),
      .patch_width = Divisor::of(shape[4] - 2),
      .weight = Matrix::row_major(call.weight, call.filters, size.depth_bytes),
      .depth_bytes = unsigned(size.depth_bytes),
      .output = {volume_of(call.out, call.dtype), volume_of(call.residual, call.dtype),
                 std::get<0>(call.bias), std::get<1>(call.bias), call.filters},
      .dtype = call.dtype,
      .scaling = {grid_of(shape, call.height, call.width), call.scales, call.weight_scales},
      .rows = int(size.rows),
  };
  const int tile = choose_int8_tile(problem, call.dtype, queue.hardware(), call.tile);
  if (tile == kInt8TileCount) {
    const Volume patches = {call.codes, args.patch_bytes, 0, row_bytes, pixel_bytes};
    const ConvGeometry geometry = {
        {1, int(shape[3]), int(shape[4])}, {1, call.side, call.side}, {1, 1, 1}, {0, -top, -left}};
    return hopper::launch(queue, problem, call.dtype, 0, patches, geometry, args.weight, args.output,
                          args.scaling);
  }
  launch_tiles(queue, "conv_int8", "conv_int8_" + std::to_string(tile), kInt8Tiles[tile], size, args);
}

// (tile, the pixels of one launch), as convolve_int8() would choose for a 16-bit result.
inline std::tuple<int, i64> plan_int8_conv(Family family, int multiprocessors, bool is_hopper,
                                           CodesShape codes_shape, int filters) {
  const Hardware hardware = {family, multiprocessors, is_hopper};
  const ConvProblem problem = int8_problem(codes_shape, filters, 3);
  const int tile = choose_int8_tile(problem, Dtype::f16, hardware);
  const ProductSize size = problem.size();
  return {tile, tile < kInt8TileCount ? rows_per_launch(kInt8Tiles[tile], size, hardware) : size.rows};
}

}  // namespace kitchen::vae
