// Whether Hopper's own GEMM runs, and with which tile.
#pragma once

#include <optional>

#include "gemm_plan.h"
#include "hopper/args.h"

namespace kitchen::hopper {

constexpr int kTileCount = std::size(kHopperTiles);

// It also needs a row-major weight and an aligned output.
inline bool fits(const GemmProblem& problem, const Hardware& hardware) {
  return hardware.hopper && problem.columns % 32 == 0 && problem.depth_bytes > 0;
}

inline i64 cluster_tiles(const HopperTile& tile, const GemmProblem& problem) {
  return ceil_div<i64>(problem.rows, HopperTile::kCluster * HopperTile::kRows) *
         ceil_div<i64>(problem.columns, tile.columns);
}

inline double estimated_clocks(const HopperTile& tile, const GemmProblem& problem, const Hardware& hardware) {
  const i64 rounds =
      ceil_div<i64>(cluster_tiles(tile, problem), hardware.multiprocessors / HopperTile::kCluster);
  const i64 steps = ceil_div<i64>(problem.depth_bytes, HopperTile::kDepthBytes);
  return 3000 + double(rounds) * (steps * (4.0 * tile.columns + 100) + 8.0 * tile.columns);
}

// The quickest of kHopperTiles, unless the portable tile `rival` is as quick.
inline std::optional<int> quicker_tile(const GemmProblem& problem, const Hardware& hardware, int rival) {
  std::optional<int> best;
  double least = kitchen::estimated_clocks(kGemmTiles[rival], problem.size(hardware), hardware);
  for (int tile = 0; tile < kTileCount; ++tile) {
    const double clocks = estimated_clocks(kHopperTiles[tile], problem, hardware);
    if (clocks < least) best = tile, least = clocks;
  }
  return best;
}

}  // namespace kitchen::hopper
