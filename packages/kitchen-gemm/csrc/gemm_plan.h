// Which GEMM kernel runs. Tiles are numbered through kGemmTiles, then kHopperTiles.
#pragma once

#include <iterator>

#include "gemm_args.h"
#include "kitchen/tile/choice.h"

namespace kitchen {

// The values of _OPERANDS in kitchen_gemm._gemm.
enum class Operands : int { i8, e4m3, f16, bf16 };

constexpr int kPortableTileCount = std::size(kGemmTiles);
constexpr int kTileCount = kPortableTileCount + std::size(kHopperTiles);

struct GemmProblem {
  Operands operands;
  i64 rows, columns, depth_bytes;
  bool plain;  // the weight is row-major, and the output is aligned

  bool fits_hopper(const Hardware& hardware) const {
    return hardware.hopper && plain && columns % 32 == 0 && depth_bytes > 0;
  }

  ProductSize size(Isa isa) const {
    const bool widened = operands == Operands::e4m3 && isa != Isa::gfx12;
    return {rows, columns, widened ? 2 * depth_bytes : depth_bytes,
            widened || operands >= Operands::f16 ? 2 : 1};
  }

  i64 hopper_cluster_tiles(const HopperTile& tile) const {
    return ceil_div<i64>(rows, HopperTile::kCluster * HopperTile::kRows) *
           ceil_div<i64>(columns, tile.columns);
  }
};

inline double estimated_clocks(const HopperTile& tile, const GemmProblem& problem, const Hardware& hardware) {
  const i64 rounds =
      ceil_div<i64>(problem.hopper_cluster_tiles(tile), hardware.multiprocessors / HopperTile::kCluster);
  const i64 steps = ceil_div<i64>(problem.depth_bytes, HopperTile::kDepthBytes);
  return 3000 + double(rounds) * (steps * (4.0 * tile.columns + 100) + 8.0 * tile.columns);
}

inline int choose_gemm_tile(const GemmProblem& problem, const Hardware& hardware) {
  const ProductSize size = problem.size(hardware.isa);
  int best = choose_tile(kGemmTiles, size, hardware);
  if (!problem.fits_hopper(hardware)) return best;
  double least = estimated_clocks(kGemmTiles[best], size, hardware);
  for (int tile = kPortableTileCount; tile < kTileCount; ++tile) {
    const double clocks = estimated_clocks(kHopperTiles[tile - kPortableTileCount], problem, hardware);
    if (clocks < least) best = tile, least = clocks;
  }
  return best;
}

}  // namespace kitchen
