// Which convolution kernel runs. Tiles are numbered through kConvTiles, then kPatchTiles.
#pragma once

#include <array>
#include <cmath>
#include <iterator>

#include "conv_args.h"
#include "kitchen/tile/choice.h"

namespace kitchen::vae {

constexpr int kPortableTileCount = std::size(kConvTiles);
constexpr int kTileCount = kPortableTileCount + std::size(kPatchTiles);

struct ConvProblem {
  std::array<i64, 5> weight, out;  // their shapes; the weight's channels are a multiple of 8
  std::array<int, 3> strides;
  Element element = Element::f16;

  i64 filters() const { return weight[0]; }
  i64 channel_bytes() const { return 2 * weight[1]; }
  i64 taps() const { return weight[2] * weight[3] * weight[4]; }
  ProductSize size() const {
    return {out[0] * out[2] * out[3] * out[4], filters(), taps() * channel_bytes(), element};
  }

  // TMA is slow on pixels of 16 bytes. The two pipelines add in different orders. The picture's size has no
  // say in which one runs, so a strip of a frame gets the same bits as the whole.
  bool fits_hopper(const Hardware& hardware) const {
    return hardware.hopper && weight[1] > 8 && strides[1] <= 4 && strides[2] <= 4;
  }

  bool fits(const PatchTile& tile) const { return !tile.shuffled() || filters() % 32 == 0; }

  int stage_taps() const {
    return strides[1] == 1 && weight[3] == PatchTile::kMostTaps ? PatchTile::kMostTaps : 1;
  }
};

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
  if (!problem.fits(tile)) return HUGE_VAL;
  const i64 rounds = ceil_div<i64>(plan_patches(tile, problem).tiles, hardware.multiprocessors);
  const i64 steps = problem.taps() * ceil_div<i64>(problem.channel_bytes(), PatchTile::kDepthBytes);
  const double area = tile.pixels * tile.filters;
  const double copied_bytes =
      (double(tile.pixels) / problem.stage_taps() + tile.filters) * PatchTile::kDepthBytes;
  // Fitted to an H100: the multiplies, their reads of shared memory, the copies from L2, or a stage's
  // latency.
  const double step = std::max({area / 64 + 20, tile.pixels * (64.0 + tile.filters) / 128, copied_bytes / 40,
                                260.0 / problem.stage_taps()});
  return rounds * (steps * step + area / 16 + 1000);
}

inline int choose_conv_tile(const ConvProblem& problem, const Hardware& hardware) {
  if (!problem.fits_hopper(hardware)) return choose_tile(kConvTiles, problem.size(), hardware);
  const auto* best = std::min_element(kPatchTiles, std::end(kPatchTiles), [&](const auto& a, const auto& b) {
    return estimated_clocks(a, problem, hardware) < estimated_clocks(b, problem, hardware);
  });
  return kPortableTileCount + int(best - kPatchTiles);
}

}  // namespace kitchen::vae
