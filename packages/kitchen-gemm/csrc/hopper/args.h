// What Hopper's GEMM kernels take, and the tiles that they are compiled for.
#pragma once

#include "gemm_args.h"
#include "kitchen/hopper/tensor_map.h"

namespace kitchen::hopper {

// A cluster is two blocks, one above the other, which share their right operand.
struct HopperTile {
  static constexpr int kRows = 128, kDepthBytes = 128, kCluster = 2, kThreads = 384;
  int columns, stages;

  KITCHEN_SHARED_CODE int stage_bytes() const { return (kRows + columns) * kDepthBytes; }
  // The stages, then the epilogue's terms and the barriers.
  KITCHEN_SHARED_CODE int shared_bytes() const { return stages * stage_bytes() + 13 * 1024; }
};

constexpr HopperTile kHopperTiles[] = {{256, 4}, {128, 6}};

struct HopperGemmArgs {
  TensorMap left, right;
  GemmOutput output;
  int steps;
  int clusters;
};

struct HopperLowRankArgs : HopperGemmArgs {
  TensorMap hidden, up;
  int rank_bytes;
};

}  // namespace kitchen::hopper
