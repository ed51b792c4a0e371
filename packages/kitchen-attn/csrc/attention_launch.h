// The launchers that quantize Q, K and V, and that attend densely.
#pragma once

#include "attention_workspace.h"

namespace kitchen::attention {

// How many items, each costing `tile_pairs` products of a tile of Q with one of K and V, one launch takes.
// A display driver resets the GPU after two seconds. A WGP of the slowest card we plan for (RX 6800 XT,
// 2.3 T/s) does 2^38 operations in 0.12 s at its peak, and so in half a second at a quarter of it.
inline i64 items_per_launch(const Hardware& hardware, int dim, i64 tile_pairs) {
  const i64 budget = i64(1) << (hardware.hopper ? 40 : 38);
  const i64 each = greater<i64>(budget / (4 * kTile * kTile * (dim > 128 ? 384 : dim)) / tile_pairs, 1);
  // Whole rounds of resident blocks, whether 3, 4, 6, 8 or 12 fit.
  return (each > 24 ? each / 24 * 24 : each) * hardware.multiprocessors;
}

// For tests and benchmarks: whether to keep Hopper to the loop that RDNA runs, the height of dense blocks,
// and the most blocks in a launch. The numbers are 0 to choose.
struct Overrides {
  bool portable;
  int rows, most_blocks;

  Overrides(const std::array<int, 3>& n) : portable(n[0]), rows(n[1]), most_blocks(n[2]) {}
  i64 limit(i64 chosen) const { return most_blocks ? most_blocks : chosen; }
};

// Calls body(first, count) on stretches of [first, end).
template <class Body>
void in_launches(i64 first, i64 end, i64 most, Body body) {
  most = lesser<i64>(most, 1 << 22);
  for (; first < end; first += most) body(first, lesser(most, end - first));
}

// The steps of `prepare`, as bits. A producer of chunks takes them one by one.
enum Step { kClear = 1, kSummarize = 2, kMeasure = 4, kPack = 8 };

using Sources = std::array<ViewArgument, 3>;
// The centre and V's steps to use in place of the measured ones, then where to put those for the next call.
using Carried = std::array<Address, 4>;

inline PrepareArgs whole_source(const Problem& problem, const Workspace& workspace, const Sources& sources,
                                Address order) {
  return {.q = to_view(sources[0]),
          .k = to_view(sources[1]),
          .v = to_view(sources[2]),
          .q_extent = problem.q,
          .k_extent = problem.k,
          .batch = problem.batch,
          .channels = problem.channels,
          .q_tiles = problem.q.tiles(),
          .k_tiles = problem.k.tiles(),
          .order = order,
          .keys = workspace.keys(),
          .statistics = workspace.statistics(false),
          .summaries = workspace.summaries()};
}

inline void pack(const Queue& queue, const Problem& problem, const PrepareArgs& args) {
  const i64 tiles = problem.q_heads() * args.q_tiles + 2 * problem.k_heads() * args.k_tiles;
  queue.launch({"attention_prepare", problem.kernel("attention_pack_"), {tiles}, kPrepareThreads}, args);
}

// `chunk` is the first tile that `sources` hold and their number, if they do not hold all.
inline void prepare(const Queue& queue, Sizes sizes, WorkspaceArgument slots, int steps, Sources sources,
                    std::optional<std::array<int, 2>> chunk, MaskArgument key_mask, Address block_len,
                    Address order, float score_scale, Address shifts, bool drifts, Carried carried) {
  const Problem problem(sizes);
  const Workspace workspace(slots);
  PrepareArgs args = whole_source(problem, workspace, sources, order);
  args.block_len = block_len;
  args.score_scale = score_scale;
  args.queries = workspace.queries(shifts);
  if (chunk) args.first_tile = (*chunk)[0], args.q_tiles = args.k_tiles = (*chunk)[1];

  if (steps & kClear) {
    const ClearArgs clear{to_mask(key_mask),
                          block_len,
                          workspace[kBias],
                          workspace[kValueScale],
                          i64(problem.batch) * problem.k.tiles() * kTile,
                          problem.k_heads() * 2 * problem.dim,
                          problem.k.rows};
    const i64 blocks = ceil_div<i64>(greater(clear.bias_count, clear.extreme_count), kPrepareThreads);
    queue.launch({"attention_prepare", "attention_clear", {blocks}, kPrepareThreads}, clear);
  }
  if (steps & kSummarize) {
    const i64 tiles = problem.k_heads() * args.k_tiles;
    queue.launch({"attention_prepare", problem.kernel("attention_summarize_"), {tiles}, kPrepareThreads},
                 args);
  }
  if (steps & kMeasure) {
    queue.launch({"attention_prepare", "attention_measure", {problem.k_heads()}, kStatisticsThreads},
                 MeasureArgs{workspace.statistics(drifts), args.summaries, problem.dim, problem.k.tiles(),
                             carried[0], carried[1], carried[2], carried[3]});
  }
  if (steps & kPack) {
    if (carried[0]) args.statistics.centre = carried[0];
    args.given_steps = carried[1];
    pack(queue, problem, args);
  }
}

// How many query rows a block of dense attention takes. Tall blocks share their keys, short ones fill the
// GPU.
inline int dense_rows(const Hardware& hardware, const Problem& problem, Overrides overrides) {
  constexpr int kTall = 2 * kTile;
  if (problem.dim > 128 || (hardware.hopper && !overrides.portable)) return kTile;
  if (overrides.rows) return overrides.rows;
  const i64 blocks = problem.q_heads() * ceil_div(problem.q.rows, kTall);
  const int wasted = round_up(problem.q.rows, kTall) - round_up(problem.q.rows, kTile);
  return blocks >= 2 * hardware.multiprocessors && 8 * wasted <= problem.q.rows ? kTall : kTile;
}

inline Launch hopper_kernel(const Problem& problem, const AttendArgs& args) {
  // Two tiles a step are quicker, but round their weights against one maximum, which adds 4% to the error.
  // Dense attention takes them where they save the most.
  const bool sparse = args.routes.lists || (!args.mask.data && problem.dim == 128 && problem.k.rows > 2048);
  return {"attention_hopper",
          problem.kernel(sparse ? "attend_hopper_" : "attend_hopper_dense_"),
          {},
          4 * kWaveSize,
          hopper_shared_bytes(problem.dim, hopper_tiles(problem.dim, sparse))};
}

// Blocks `first` to `end`, counted through the heads, of `rows` query rows each.
inline void attend(const Queue& queue, const Problem& problem, AttendArgs args, int rows, Overrides overrides,
                   i64 first, i64 end) {
  Launch launch = queue.hardware().hopper && !overrides.portable
                      ? hopper_kernel(problem, args)
                      : Launch{"attention",
                               problem.kernel("attend_") + "x" + std::to_string(rows),
                               {},
                               loop_threads(problem.dim, rows)};
  // How few tiles routing chose is not known here, so every block counts as dense.
  const i64 tile_pairs = i64(problem.k.tiles() + args.extra_tiles) * (rows / kTile);
  in_launches(first, end, overrides.limit(items_per_launch(queue.hardware(), problem.dim, tile_pairs)),
              [&](i64 from, i64 count) {
                args.first_block = from;
                launch.grid = {count};
                queue.launch(launch, args);
              });
}

inline AttendArgs plain_attention(const Problem& problem, const Workspace& workspace, const ViewArgument& out,
                                  Address shifts, Address lse, bool drifts) {
  return {.queries = workspace.queries(shifts),
          .keys = workspace.keys(),
          .statistics = workspace.statistics(drifts),
          .q_extent = problem.q,
          .k_extent = problem.k,
          .channels = problem.channels,
          .out = to_view(out),
          .lse = lse};
}

inline void attend_densely(const Queue& queue, Sizes sizes, WorkspaceArgument slots, MaskArgument mask,
                           ViewArgument out, Address shifts, Address lse, std::array<int, 3> forced) {
  const Overrides overrides(forced);
  const Problem problem(sizes);
  AttendArgs args = plain_attention(problem, slots, out, shifts, lse, false);
  args.mask = to_mask(mask);
  const int rows = dense_rows(queue.hardware(), problem, overrides);
  attend(queue, problem, args, rows, overrides, 0, problem.q_heads() * ceil_div(problem.q.rows, rows));
}

}  // namespace kitchen::attention
