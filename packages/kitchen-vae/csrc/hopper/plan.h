// Whether Hopper's own loop takes a convolution, and with which tile.
#pragma once

#include <cmath>

#include "conv/plan.h"
#include "hopper/args.h"

namespace kitchen::vae::hopper {

constexpr int kTileCount = std::size(kPatchTiles);

// TMA is slow on pixels of 16 bytes. The two pipelines add in different orders. The picture's size has no say
// in which one runs, so a strip of a frame gets the same bits as the whole.
inline bool fits(const ConvProblem& problem, const Hardware& hardware) {
  return hardware.hopper && problem.channel_bytes() > 16 && problem.strides[1] <= 4 &&
         problem.strides[2] <= 4;
}

inline bool fits(const ConvProblem& problem, const PatchTile& tile) {
  return !tile.shuffled() || problem.filters() % 32 == 0;
}

inline int stage_taps(const ConvProblem& problem) {
  return problem.strides[1] == 1 && problem.weight[3] <= PatchTile::kMostTaps ? int(problem.weight[3]) : 1;
}

struct Patches {
  int width_log2;
  i64 across, down, columns, tiles;
};

// The patch shape that covers a frame with the fewest tiles. The squarest wins a tie.
inline Patches plan_patches(const PatchTile& tile, const ConvProblem& problem) {
  Patches best = {};
  for (const int width_log2 : {4, 3, 5}) {
    const i64 across = ceil_div<i64>(problem.out[4], 1 << width_log2);
    const i64 down = ceil_div<i64>(problem.out[3], tile.pixels >> width_log2);
    const i64 columns = ceil_div<i64>(problem.filters(), tile.filters);
    const i64 tiles = problem.out[0] * problem.out[2] * down * across * columns;
    if (!best.tiles || tiles < best.tiles) best = {width_log2, across, down, columns, tiles};
  }
  return best;
}

inline double estimated_clocks(const PatchTile& tile, const ConvProblem& problem, const Hardware& hardware) {
  if (!fits(problem, tile)) return HUGE_VAL;
  const i64 rounds = ceil_div<i64>(plan_patches(tile, problem).tiles, hardware.multiprocessors);
  const i64 steps = problem.taps() * ceil_div<i64>(problem.channel_bytes(), PatchTile::kDepthBytes);
  const double area = tile.pixels * tile.filters;
  const double copied_bytes =
      (double(tile.pixels) / stage_taps(problem) + tile.filters) * PatchTile::kDepthBytes;
  // Fitted to an H100: the multiplies, their reads of shared memory, the copies from L2, or a stage's
  // latency.
  const double step = std::max({area / 64 + 20, tile.pixels * (64.0 + tile.filters) / 128, copied_bytes / 40,
                                260.0 / stage_taps(problem)});
  return rounds * (steps * step + area / 16 + 1000);
}

inline int quickest_tile(const ConvProblem& problem, const Hardware& hardware) {
  const auto* best = std::min_element(kPatchTiles, std::end(kPatchTiles), [&](const auto& a, const auto& b) {
    return estimated_clocks(a, problem, hardware) < estimated_clocks(b, problem, hardware);
  });
  return int(best - kPatchTiles);
}

// For INT8, where each of the problem's batch items is a patch.
inline bool takes_int8(const ConvProblem& problem, Dtype dtype, const Hardware& hardware) {
  return fits(problem, hardware) && fits(problem, kPatchTiles[0]) && dtype != Dtype::f32;
}

// An estimate: a half-empty tile, or a third of the GPU, is no quicker than the portable loop.
inline bool pays_for_int8(const ConvProblem& problem, const Hardware& hardware) {
  return 2 * problem.out[3] * problem.out[4] > kPatchTiles[0].pixels &&
         3 * plan_patches(kPatchTiles[0], problem).tiles > hardware.multiprocessors;
}

// A cluster holds a patch, and its size is compiled in.
inline bool quantizes(i64 batch, int channels, Dtype dtype, const Hardware& hardware) {
  return hardware.hopper && dtype != Dtype::f32 && batch <= 65535 &&
         (channels == 128 || channels == 256 || channels == 512);
}

}  // namespace kitchen::vae::hopper
