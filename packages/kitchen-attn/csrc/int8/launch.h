// The launchers that quantize Q, K and V, and that attend densely.
#pragma once

#include "common/pacing.h"
#include "hopper/launch.h"
#include "int8/plan.h"

namespace kitchen::attention {

// The steps of `prepare`, as bits. A producer of chunks surveys the first, and summarizes and packs the Q and
// K of each. V waits in a stash until all is measured: then kPackRest packs it, and sets keys apart.
enum Step { kSurveyRows = 1, kSummarize = 2, kMeasure = 4, kPackAll = 8, kPackChunk = 16, kPackRest = 32 };

using Sources = std::array<ViewArgument, 3>;
// The centre to use in place of the measured one, then where to put the centre and V's steps for the next
// call.
using Carried = std::array<Address, 3>;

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
          .summaries = workspace.summaries(),
          .survey = workspace.survey(),
          .apart = workspace.apart()};
}

inline void pack(const Queue& queue, const Problem& problem, const PrepareArgs& args) {
  const i64 tiles = problem.q_heads() * args.q_tiles + 2 * problem.k_heads() * args.k_tiles;
  queue.launch({"attention_pack", problem.kernel("attention_pack_"), {tiles}, kPrepareThreads}, args);
}

// `chunk` is the first tile that `sources` hold and their number, if they do not hold all.
inline void prepare(const Queue& queue, Sizes sizes, WorkspaceArgument slots, int steps, Sources sources,
                    std::optional<std::array<int, 2>> chunk, MaskArgument key_mask, Address block_len,
                    Address order, float score_scale, Address shifts, bool drifts, Carried carried,
                    ViewArgument stash) {
  const Problem problem(sizes);
  const Workspace workspace(slots);
  PrepareArgs args = whole_source(problem, workspace, sources, order);
  args.block_len = block_len;
  args.score_scale = score_scale;
  args.queries = workspace.queries(shifts);
  args.stash = to_view(stash);
  if (chunk) args.first_tile = (*chunk)[0], args.q_tiles = args.k_tiles = (*chunk)[1];

  if (steps & kSurveyRows) {
    queue.launch({"attention_survey", "attention_survey", {problem.k_heads()}, kStatisticsThreads},
                 SurveyArgs{args, to_mask(key_mask), carried[0], problem.dim});
  }
  if (steps & kSummarize) {
    const i64 tiles = problem.k_heads() * args.k_tiles;
    queue.launch({"attention_measure", problem.kernel("attention_summarize_"), {tiles}, kPrepareThreads},
                 args);
  }
  if (steps & kMeasure) {
    queue.launch({"attention_measure", "attention_measure", {problem.k_heads()}, kStatisticsThreads},
                 MeasureArgs{workspace.statistics(drifts), args.summaries, args.survey, args.apart,
                             problem.dim, problem.k.tiles(), carried[0], carried[1], carried[2]});
  }
  if (carried[0]) args.statistics.centre = carried[0];
  if (steps & kPackChunk) args.v = {}, args.apart = {};
  if (steps & kPackRest) args.v = args.stash, args.k = {}, args.q_tiles = 0;
  if (steps & (kPackAll | kPackChunk | kPackRest)) pack(queue, problem, args);
}

// Blocks `first` to `end`, counted through the heads, of `rows` query rows each.
inline void attend(const Queue& queue, const Problem& problem, AttendArgs args, int rows, Overrides overrides,
                   i64 first, i64 end) {
  Launch launch{"attention",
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
          .apart = workspace.apart(),
          .q_extent = problem.q,
          .k_extent = problem.k,
          .channels = problem.channels,
          .out = to_view(out),
          .lse = lse};
}

inline void attend_densely(const Queue& queue, Sizes sizes, WorkspaceArgument slots, MaskArgument mask,
                           MaskArgument only_rows, ViewArgument out, Address shifts, Address lse,
                           std::array<int, 2> forced, int hopper_tiles) {
  const Overrides overrides(forced);
  const Problem problem(sizes);
  AttendArgs args = plain_attention(problem, slots, out, shifts, lse, false);
  args.mask = to_mask(mask);
  args.only_rows = to_mask(only_rows);
  if (queue.hardware().hopper && !overrides.rows)
    return attend_on_hopper(queue, problem, args, overrides, 0, problem.q_heads() * problem.q.tiles(),
                            hopper_tiles);
  const int rows = dense_rows(queue.hardware(), problem, overrides);
  attend(queue, problem, args, rows, overrides, 0, problem.q_heads() * ceil_div(problem.q.rows, rows));
}

}  // namespace kitchen::attention
