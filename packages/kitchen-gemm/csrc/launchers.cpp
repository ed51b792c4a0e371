#include "gemm_plan.h"
#include "kitchen/hopper/make_tensor_map.h"
#include "kitchen/host/bindings.h"

namespace kitchen {
namespace {

constexpr const char* kOperandNames[] = {"i8", "e4m3", "f16", "bf16"};

void launch_portable(const Queue& queue, const GemmProblem& problem, int tile, GemmArgs args) {
  const TileShape& shape = kGemmTiles[tile];
  const std::string image = std::string("gemm_") + kOperandNames[int(problem.operands)];
  const i64 share = rows_per_launch(shape, problem.size(queue.hardware().isa), queue.hardware());
  for (i64 first = 0; first < problem.rows; first += share) {
    args.first_row = int(first);
    args.tile_rows = int(ceil_div<i64>(lesser(share, problem.rows - first), shape.rows));
    const i64 blocks = args.tile_rows * ceil_div<i64>(problem.columns, shape.columns);
    queue.launch({image, image + "_" + std::to_string(tile), {blocks}, shape.threads(), shape.shared_bytes()},
                 args);
  }
}

void launch_hopper(const Queue& queue, const GemmProblem& problem, int tile, const GemmArgs& args) {
  constexpr int kCluster = HopperTile::kCluster, kDepth = HopperTile::kDepthBytes;
  const HopperTile& shape = kHopperTiles[tile];
  const i64 pitch = args.right.row_bytes;
  const int clusters =
      int(lesser<i64>(problem.hopper_cluster_tiles(shape), queue.hardware().multiprocessors / kCluster));
  const HopperGemmArgs hopper_args = {
      hopper::make_tensor_map(queue.driver(), args.left.data, problem.depth_bytes, kDepth,
                              {{problem.rows, args.left.row_bytes, HopperTile::kRows}}),
      // Row 8 j + 2 c + e of each 32 in shared memory is the weight's row 8 c + 2 j + e.
      hopper::make_tensor_map(queue.driver(), args.right.data, problem.depth_bytes, kDepth,
                              {{2, pitch, 2},
                               {4, 8 * pitch, 4},
                               {4, 2 * pitch, 4},
                               {problem.columns / 32, 32 * pitch, shape.columns / kCluster / 32}}),
      args.output,
      int(ceil_div<i64>(problem.depth_bytes, kDepth)),
      clusters,
  };
  const std::string kernel =
      std::string("gemm_hopper_") + kOperandNames[int(problem.operands)] + "_" + std::to_string(tile);
  queue.launch({"gemm_hopper", kernel, {clusters * kCluster}, HopperTile::kThreads, shape.shared_bytes()},
               hopper_args);
}

// `tile` is -1 to choose one.
void gemm(const Queue& queue, int operands, int rows, int columns, unsigned depth_bytes, Address left,
          i64 left_row_bytes, Address right, i64 right_row_bytes, bool right_tiled, Address out, Dtype dtype,
          Address row_scale, bool scale_each_row, Address column_scale, bool scale_each_column, Address bias,
          Dtype bias_dtype, Address residual, Address residual_scale, Dtype residual_scale_dtype, int tile) {
  bool aligned = columns % 8 == 0 && (!scale_each_column || column_scale.aligned(16));
  for (const Address& address : {out, bias, residual, residual_scale}) aligned &= address.aligned(16);
  const GemmArgs args = {
      .left = Matrix::row_major(left, rows, left_row_bytes),
      .right = right_tiled ? Matrix::tiled(right, columns, depth_bytes)
                           : Matrix::row_major(right, columns, right_row_bytes),
      .output = {out, row_scale, column_scale, bias, residual, residual_scale, rows, columns, dtype,
                 bias_dtype, residual_scale_dtype, scale_each_row, scale_each_column, aligned},
      .depth_bytes = depth_bytes,
  };
  const GemmProblem problem = {Operands(operands), rows, columns, depth_bytes, aligned && !right_tiled};
  if (tile < 0 && rows == 1 && problem.operands == Operands::i8) {
    return queue.launch({"gemv_i8", "gemv_i8", {ceil_div(columns, kGemvColumns)}, kGemvThreads}, args);
  }
  if (tile < 0) tile = choose_gemm_tile(problem, queue.hardware());
  if (tile < kPortableTileCount) {
    launch_portable(queue, problem, tile, args);
  } else if (tile < kTileCount && problem.fits_hopper(queue.hardware())) {
    launch_hopper(queue, problem, tile - kPortableTileCount, args);
  } else {
    throw std::invalid_argument("tile " + std::to_string(tile) + " cannot run this GEMM on this device");
  }
}

// (tile, its rows, its columns, the rows of one launch), as gemm() would choose for plain operands.
std::tuple<int, int, int, i64> plan(Isa isa, int multiprocessors, bool hopper, int operands, i64 rows,
                                    i64 columns, i64 depth_bytes) {
  const Hardware hardware = {isa, multiprocessors, hopper};
  const GemmProblem problem = {Operands(operands), rows, columns, depth_bytes, true};
  const int tile = choose_gemm_tile(problem, hardware);
  if (tile >= kPortableTileCount)
    return {tile, HopperTile::kRows, kHopperTiles[tile - kPortableTileCount].columns, rows};
  const TileShape& shape = kGemmTiles[tile];
  return {tile, shape.rows, shape.columns, rows_per_launch(shape, problem.size(isa), hardware)};
}

}  // namespace
}  // namespace kitchen

PYBIND11_MODULE(_launchers, module) {
  kitchen::bind_context(module);
  kitchen::bind_launcher(module, "gemm", kitchen::gemm);
  module.def("plan", kitchen::plan);
  module.attr("PORTABLE_TILES") = kitchen::kPortableTileCount;
  module.attr("TILES") = kitchen::kTileCount;
}
