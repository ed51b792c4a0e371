// The one GEMM launcher. Tiles are numbered through kGemmTiles, then Hopper's.
#include "gemm_plan.h"
#include "hopper/launch.h"
#include "kitchen/packed/argument.h"

namespace kitchen {
namespace {

constexpr int kTileCount = kPortableTileCount + hopper::kTileCount;

// GemmOutput gives the formula.
struct GemmCall {
  Element element;
  int rows, columns;
  unsigned depth_bytes;
  Address left, right;
  i64 left_row_bytes, right_row_bytes;
  bool left_tiled, right_tiled;
  std::optional<PackedArgument> packed;  // in place of `right`, for at most kPackedGemvRows rows
  Dtype left_dtype;                      // if those are floats
  Address hidden, up;                    // LowRank's, or null
  i64 hidden_row_bytes, up_row_bytes;
  unsigned rank_bytes;
  Address out, row_scale, column_scale, bias, residual, residual_scale;
  Dtype dtype, bias_dtype, residual_scale_dtype;
  bool scale_each_row, scale_each_column;
  int items;                 // equal runs of rows, each with its own residual_scale
  i64 residual_scale_bytes;  // from one of those to the next
  int tile;                  // -1 to choose one
};

LowRankGemmArgs arguments_of(const GemmCall& call) {
  bool aligned = call.columns % 8 == 0 && (!call.scale_each_column || call.column_scale.aligned(16));
  for (const Address& address : {call.out, call.bias, call.residual, call.residual_scale}) {
    aligned &= address.aligned(16);
  }
  const GemmArgs args = {
      .left = call.left_tiled ? Matrix::tiled(call.left, call.rows, call.depth_bytes)
                              : Matrix::row_major(call.left, call.rows, call.left_row_bytes),
      .right = call.right_tiled ? Matrix::tiled(call.right, call.columns, call.depth_bytes)
                                : Matrix::row_major(call.right, call.columns, call.right_row_bytes),
      .output = {call.out, call.row_scale, call.column_scale, call.bias, call.residual, call.residual_scale,
                 call.rows, call.columns, call.dtype, call.bias_dtype, call.residual_scale_dtype,
                 call.scale_each_row, call.scale_each_column, aligned},
      .depth_bytes = call.depth_bytes,
  };
  return {args,
          {Matrix::row_major(call.hidden, call.rows, call.hidden_row_bytes),
           Matrix::row_major(call.up, call.columns, call.up_row_bytes), call.rank_bytes}};
}

int choose(const GemmProblem& problem, const Hardware& hardware, bool fits_hopper) {
  const int portable = choose_gemm_tile(problem, hardware);
  const auto quicker = fits_hopper ? hopper::quicker_tile(problem, hardware, portable) : std::nullopt;
  return quicker ? kPortableTileCount + *quicker : portable;
}

void launch_portable(const Queue& queue, const GemmProblem& problem, int tile, LowRankGemmArgs args) {
  const TileShape& shape = kGemmTiles[tile];
  const std::string name = "gemm_" + problem.kind();
  const std::string image = tile == kWideTile ? "gemm_wide" : name;
  args.stagger_mask = stagger_mask(problem, queue.hardware());
  const i64 share = rows_per_launch(shape, problem.size(queue.hardware()), queue.hardware());
  for (i64 first = 0; first < problem.rows; first += share) {
    args.first_row = int(first);
    args.tile_rows = int(ceil_div<i64>(lesser(share, problem.rows - first), shape.rows));
    const i64 blocks = args.tile_rows * ceil_div<i64>(problem.columns, shape.columns);
    queue.launch({image, name + "_" + std::to_string(tile), {blocks}, shape.threads(), shape.shared_bytes()},
                 args);
  }
}

void multiply(const Queue& queue, const GemmCall& call) {
  const LowRankGemmArgs args = arguments_of(call);
  if (call.packed) {
    const PackedMatrix weight = to_matrix(*call.packed);
    const char* kernel = is_integer(weight.packing) ? "gemv_integers" : "gemv_floats";
    return queue.launch(
        {"gemv_packed", kernel, {ceil_div(call.columns, kGemvColumns)}, kGemvThreads},
        PackedGemvArgs{args.left, weight, args.output, call.left_dtype, call.element == Element::i4});
  }
  if (call.tile < 0 && call.rows == 1 && call.element == Element::i8 && !call.up) {
    return queue.launch({"gemv_i8", "gemv_i8", {ceil_div(call.columns, kGemvColumns)}, kGemvThreads}, args);
  }
  const GemmProblem problem = {call.element, call.rows, call.columns, call.depth_bytes, bool(call.up)};
  const bool fits_hopper =
      args.output.aligned && !call.left_tiled && !call.right_tiled && hopper::fits(problem, queue.hardware());
  const int tile = call.tile < 0 ? choose(problem, queue.hardware(), fits_hopper) : call.tile;
  if (tile < kPortableTileCount) {
    launch_portable(queue, problem, able_tile(tile, problem, args.output, queue.hardware()), args);
  } else if (tile < kTileCount && fits_hopper) {
    hopper::launch(queue, problem, tile - kPortableTileCount, args);
  } else {
    throw std::invalid_argument("tile " + std::to_string(tile) + " cannot run this GEMM on this device");
  }
}

// Items of tiled rows are whole tiles.
void gemm(const Queue& queue, const GemmCall& call) {
  for (i64 item = 0; item < call.items; ++item) {
    GemmCall part = call;
    part.rows = call.rows / call.items;
    const i64 first = item * part.rows, out_bytes = first * call.columns * size_of(call.dtype);
    part.left = call.left + first * call.left_row_bytes;
    part.hidden = call.hidden + first * call.hidden_row_bytes;
    part.row_scale = call.row_scale + first * call.scale_each_row * 4;
    part.out = call.out + out_bytes;
    part.residual = call.residual + out_bytes;
    part.residual_scale = call.residual_scale + item * call.residual_scale_bytes;
    multiply(queue, part);
  }
}

void widen(const Queue& queue, Address codes, int rows, i64 row_bytes, unsigned depth_bytes, int format,
           Address out, i64 out_row_bytes) {
  const unsigned across = ceil_div<unsigned>(depth_bytes, kWidenBytes);
  queue.launch({"widen", "widen", {i64(across) * ceil_div(rows, kWidenRows)}, kWidenThreads},
               WidenArgs{Matrix::row_major(codes, rows, row_bytes),
                         Matrix::row_major(out, rows, out_row_bytes), Narrow(format), depth_bytes, across});
}

// (tile, its rows, its columns, the rows of one launch), as gemm() would choose for plain operands.
std::tuple<int, int, int, i64> plan(Family family, int multiprocessors, bool is_hopper, Element element,
                                    i64 rows, i64 columns, i64 depth_bytes) {
  const Hardware hardware = {family, multiprocessors, is_hopper};
  const GemmProblem problem = {element, rows, columns, depth_bytes};
  const int tile = choose(problem, hardware, hopper::fits(problem, hardware));
  if (tile >= kPortableTileCount) {
    return {tile, hopper::HopperTile::kRows, hopper::kHopperTiles[tile - kPortableTileCount].columns, rows};
  }
  const TileShape& shape = kGemmTiles[tile];
  return {tile, shape.rows, shape.columns, rows_per_launch(shape, problem.size(hardware), hardware)};
}

}  // namespace
}  // namespace kitchen

#define FIELD(name) KITCHEN_FIELD(kitchen::GemmCall, name)

PYBIND11_MODULE(_launchers, module) {
  kitchen::bind_context(module);
  kitchen::bind_launcher(module, "gemm", kitchen::gemm, FIELD(element), FIELD(rows), FIELD(columns),
                         FIELD(depth_bytes), FIELD(left), FIELD(right), FIELD(left_row_bytes),
                         FIELD(right_row_bytes), FIELD(left_tiled), FIELD(right_tiled), FIELD(packed),
                         FIELD(left_dtype), FIELD(hidden), FIELD(up), FIELD(hidden_row_bytes),
                         FIELD(up_row_bytes), FIELD(rank_bytes), FIELD(items), FIELD(residual_scale_bytes),
                         FIELD(out), FIELD(row_scale), FIELD(column_scale), FIELD(bias), FIELD(residual),
                         FIELD(residual_scale), FIELD(dtype), FIELD(bias_dtype), FIELD(residual_scale_dtype),
                         FIELD(scale_each_row), FIELD(scale_each_column), FIELD(tile));
  kitchen::bind_launcher(module, "widen", kitchen::widen);
  module.attr("WIDE_TILE") = kitchen::kWideTile;
  module.def("plan", kitchen::plan);
  module.attr("PORTABLE_TILES") = kitchen::kPortableTileCount;
  module.attr("TILES") = kitchen::kTileCount;
}
