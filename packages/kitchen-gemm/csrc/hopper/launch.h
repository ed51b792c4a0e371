// The launcher of Hopper's GEMM kernels.
#pragma once

#include "hopper/plan.h"
#include "kitchen/hopper/make_tensor_map.h"
#include "kitchen/host/queue.h"

namespace kitchen::hopper {

inline void launch(const Queue& queue, const GemmProblem& problem, int tile, const LowRankGemmArgs& args) {
  constexpr int kCluster = HopperTile::kCluster, kDepth = HopperTile::kDepthBytes;
  const HopperTile& shape = kHopperTiles[tile];
  const auto left_map = [&](const Matrix& left, i64 depth_bytes) {
    return make_tensor_map(queue.driver(), left.data, depth_bytes, kDepth,
                           {{problem.rows, left.row_bytes, HopperTile::kRows}});
  };
  // Row 8 j + 2 c + e of each 32 in shared memory is the weight's row 8 c + 2 j + e.
  const auto right_map = [&](const Matrix& right, i64 depth_bytes) {
    const i64 pitch = right.row_bytes;
    return make_tensor_map(queue.driver(), right.data, depth_bytes, kDepth,
                           {{2, pitch, 2},
                            {4, 8 * pitch, 4},
                            {4, 2 * pitch, 4},
                            {problem.columns / 32, 32 * pitch, shape.columns / kCluster / 32}});
  };
  const int clusters =
      int(lesser<i64>(cluster_tiles(shape, problem), queue.hardware().multiprocessors / kCluster));
  HopperLowRankArgs own = {{left_map(args.left, problem.depth_bytes),
                            right_map(args.right, problem.depth_bytes), args.output,
                            int(ceil_div<i64>(problem.depth_bytes, kDepth)), clusters}};
  if (problem.has_low_rank) {
    own.rank_bytes = args.low_rank.depth_bytes;
    own.hidden = left_map(args.low_rank.hidden, own.rank_bytes);
    own.up = right_map(args.low_rank.up, own.rank_bytes);
  }
  const std::string kernel = "gemm_hopper_" + problem.kind() + "_" + std::to_string(tile);
  queue.launch({"gemm_hopper", kernel, {clusters * kCluster}, HopperTile::kThreads, shape.shared_bytes()},
               own);
}

}  // namespace kitchen::hopper
