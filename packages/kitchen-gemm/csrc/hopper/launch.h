// The launcher of Hopper's GEMM kernels.
#pragma once

#include "hopper/plan.h"
#include "kitchen/hopper/make_tensor_map.h"
#include "kitchen/host/queue.h"

namespace kitchen::hopper {

inline void launch(const Queue& queue, const GemmProblem& problem, int tile, const GemmArgs& args) {
  constexpr int kCluster = HopperTile::kCluster, kDepth = HopperTile::kDepthBytes;
  const HopperTile& shape = kHopperTiles[tile];
  const i64 pitch = args.right.row_bytes;
  const int clusters =
      int(lesser<i64>(cluster_tiles(shape, problem), queue.hardware().multiprocessors / kCluster));
  const HopperGemmArgs hopper_args = {
      make_tensor_map(queue.driver(), args.left.data, problem.depth_bytes, kDepth,
                      {{problem.rows, args.left.row_bytes, HopperTile::kRows}}),
      // Row 8 j + 2 c + e of each 32 in shared memory is the weight's row 8 c + 2 j + e.
      make_tensor_map(queue.driver(), args.right.data, problem.depth_bytes, kDepth,
                      {{2, pitch, 2},
                       {4, 8 * pitch, 4},
                       {4, 2 * pitch, 4},
                       {problem.columns / 32, 32 * pitch, shape.columns / kCluster / 32}}),
      args.output,
      int(ceil_div<i64>(problem.depth_bytes, kDepth)),
      clusters,
  };
  const std::string kernel =
      std::string("gemm_hopper_") + kElementNames[int(problem.element)] + "_" + std::to_string(tile);
  queue.launch({"gemm_hopper", kernel, {clusters * kCluster}, HopperTile::kThreads, shape.shared_bytes()},
               hopper_args);
}

}  // namespace kitchen::hopper
