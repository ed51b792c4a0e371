// The launcher of Sol-Attn, from quantized tiles and their summaries on.
#pragma once

#include <utility>

#include "int8/launch.h"

namespace kitchen::attention {

// tau, the top-k count or -1, the band's two ends, the four ends of the sinks, and whether there is a tail.
using Routing = std::tuple<float, int, int, int, std::array<int, 4>, bool>;
// token_aug: keys to a pair of query blocks or 0, stretches of keys, and pairs whose extra tiles fit at once.
using TokenPlan = std::array<int, 3>;

inline void route(const Queue& queue, const Problem& problem, RouteArgs args, Overrides overrides) {
  args.groups = problem.q_heads() * ceil_div(args.q_blocks, kRouteRows);
  // In fp32, and with top-k's five passes, a key block costs a wave about a 20th of a pair of tiles.
  const i64 cost = ceil_div(kRouteWaves * args.k_blocks, 20);
  in_launches(0, ceil_div<i64>(args.groups, kRouteWaves),
              overrides.limit(items_per_launch(queue.hardware(), problem.dim, cost)),
              [&](i64 first, i64 count) {
                args.first_group = first * kRouteWaves;
                queue.launch({"sol_route", "sol_route", {count}, kRouteWaves * kWaveSize}, args);
              });
}

// Quantizes fp32 rows of the workspace, `rows` to a head, as if they were a caller's.
inline PrepareArgs derived_source(const Problem& problem, const Workspace& workspace, int rows, Slot q,
                                  Slot k, Slot v) {
  const auto view = [&](Slot slot) {
    const i64 head = i64(rows) * problem.dim;
    return View{workspace[slot], problem.q.heads * head, problem.dim, head, Dtype::f32};
  };
  const Extent extent{problem.q.heads, rows};
  return {.q = view(q),
          .k = view(k),
          .v = view(v),
          .q_extent = extent,
          .k_extent = extent,
          .batch = problem.batch,
          .channels = problem.dim,
          .score_scale = 1,
          .statistics = workspace.statistics(false),
          .survey = workspace.survey()};
}

// Makes each head's pooled blocks into extra tiles, in slots that routing has finished with.
inline void pool_blocks(const Queue& queue, const Problem& problem, const Workspace& workspace,
                        const Sources& sources, AttendArgs& args) {
  PoolArgs pool{whole_source(problem, workspace, sources, {std::uintptr_t(args.order)}), workspace[kVariance],
                workspace[kCentroids], workspace[kValueMeans], workspace[kTailWeights]};
  PoolArgs padded = pool;
  padded.source.channels = problem.dim;
  queue.launch({"sol_pool", "sol_mean_query", {problem.q_heads()}, kPrepareThreads}, padded);
  const i64 blocks = problem.k_heads() * problem.k.tiles();
  queue.launch({"sol_pool", problem.kernel("sol_pool_"), {blocks}, kPrepareThreads}, pool);

  PrepareArgs pooled =
      derived_source(problem, workspace, problem.k.tiles(), kCentroids, kCentroids, kValueMeans);
  // To the packing kernel, each head is a batch item whose two heads are the copies.
  Problem copies = problem;
  copies.batch = pooled.batch = int(problem.k_heads());
  copies.k.heads = pooled.k_extent.heads = 2;
  for (View* view : {&pooled.k, &pooled.v}) view->batch_stride = std::exchange(view->head_stride, 0);
  pooled.twice = true;
  pooled.k_tiles = pooled.k_extent.tiles();
  args.extra_tiles = 2 * pooled.k_tiles;
  args.extra = pooled.keys = workspace.tiles_in(kKeyMeans, problem.k_heads() * args.extra_tiles, problem.dim);
  pooled.keys.bias = nullptr;
  args.extra.bias = pool.bias;
  pack(queue, copies, pooled);
}

// Finds each pair's tokens, and moves the rest of their blocks into the tail.
inline void scan_tokens(const Queue& queue, const Problem& problem, const Workspace& workspace,
                        TokenArgs args, Overrides overrides) {
  const int pairs = ceil_div(args.q_blocks, 2);
  PrepareArgs centroids =
      derived_source(problem, workspace, pairs, kPairCentroids, kPairCentroids, kPairCentroids);
  centroids.q_tiles = centroids.q_extent.tiles();
  args.queries = centroids.queries = {workspace[kPairCodes], workspace[kPairScales]};
  pack(queue, problem, centroids);

  const i64 parts = problem.q_heads() * pairs * args.stretches;
  args.parts = {workspace[kExtraTiles], workspace[kExtraTiles] + parts * problem.dim * 4};
  const i64 most =
      items_per_launch(queue.hardware(), problem.dim, 2 * ceil_div(args.k_blocks, args.stretches));
  for (const bool counting : {true, false}) {
    args.counting = counting;
    in_launches(0, problem.q_heads() * centroids.q_tiles * args.stretches, overrides.limit(most),
                [&](i64 first, i64 count) {
                  args.first = first;
                  queue.launch(
                      {"sol_tokens", problem.kernel("sol_scan_"), {count}, loop_threads(problem.dim, kTile)},
                      args);
                });
  }
  if (args.tail.values)
    queue.launch({"sol_tokens", "sol_merge", {problem.q_heads() * args.q_blocks}, kWaveSize}, args);
}

// The exact stage on the schedule's pairs of query blocks, from `first` to `end`.
inline void attend_pairs(const Queue& queue, const Problem& problem, const AttendArgs& args,
                         Overrides overrides, i64 first, i64 end) {
  if (queue.hardware().hopper && !overrides.rows)
    return attend_on_hopper(queue, problem, args, overrides, 2 * first, 2 * end);
  attend(queue, problem, args, kTile, overrides, 2 * first, 2 * end);
}

// The exact stage alone, on lists that the caller has made.
inline void attend_listed(const Queue& queue, Sizes sizes, WorkspaceArgument slots, Address lists,
                          Address counts, Address apart_sets, ViewArgument out,
                          std::array<int, 2> overrides) {
  const Problem problem(sizes);
  AttendArgs args = plain_attention(problem, slots, out, {}, {}, false);
  args.routes = {lists, counts, nullptr, apart_sets};
  args.schedule = {u32(problem.q_heads()), u32(ceil_div(problem.q.tiles(), 2))};
  attend_pairs(queue, problem, args, overrides, 0, problem.q_heads() * args.schedule.pairs);
}

// `lse` holds the rows' shifts on entry. `sources` are read only if there is an `order`.
inline void attend_sparsely(const Queue& queue, Sizes sizes, WorkspaceArgument slots, Routing routing,
                            TokenPlan token_plan, Sources sources, Address order, ViewArgument gate,
                            Address coarse, ViewArgument out, Address lse, bool drifts,
                            std::array<int, 2> overrides) {
  const Problem problem(sizes);
  const Workspace workspace(slots);
  const auto& [tau, top_count, before, after, sinks, has_tail] = routing;
  const auto [budget, stretches, pairs_at_once] = token_plan;
  const int q_blocks = problem.q.tiles(), k_blocks = problem.k.tiles();

  AttendArgs args = plain_attention(problem, workspace, out, lse, lse, drifts);
  args.routes = {workspace[kLists], workspace[kListCounts], workspace[kBitmap], workspace[kApartSets]};
  args.order = order;
  // Each tail takes the place of its centroid.
  if (has_tail && !order) args.tail = {workspace[kCentroids], workspace[kTailWeights]};
  const Tokens tokens{workspace[kPairCentroids], workspace[kFloors],   workspace[kHistograms],
                      workspace[kTokenCounts],   workspace[kAdmitted], budget};
  RouteArgs router{workspace.summaries(),
                   workspace[kVariance],
                   args.routes,
                   args.tail,
                   tokens,
                   args.apart.keys,
                   has_tail && order,
                   problem.dim,
                   q_blocks,
                   k_blocks,
                   tau,
                   top_count,
                   before,
                   after,
                   {sinks[0], sinks[1], sinks[2], sinks[3]}};
  if (gate) {
    RouteArgs pooling = router;
    pooling.routes = {}, pooling.tokens = {}, pooling.top_count = -1;
    pooling.tail = {coarse};
    route(queue, problem, pooling, overrides);
    args.coarse = coarse;
    args.gate = to_view(gate);
  }
  route(queue, problem, router, overrides);
  if (has_tail && order) pool_blocks(queue, problem, workspace, sources, args);
  const u32 pairs = ceil_div(q_blocks, 2), first_long = lesser<u32>(sinks[2] / 2, pairs);
  const u32 end_long = sinks[2] < sinks[3] ? lesser<u32>(ceil_div(sinks[3], 2), pairs) : first_long;
  args.schedule = {u32(problem.q_heads()), pairs, first_long, end_long - first_long};
  if (!budget) return attend_pairs(queue, problem, args, overrides, 0, problem.q_heads() * pairs);

  args.extra_tiles = budget / kTile;
  args.extra = workspace.tiles_in(kExtraTiles, i64(pairs_at_once) * args.extra_tiles, problem.dim);
  args.token_counts = tokens.counts;
  TokenArgs scan{.keys = args.keys,
                 .statistics = args.statistics,
                 .apart_keys = args.apart.keys,
                 .tokens = tokens,
                 .bitmap = args.routes.bitmap,
                 .tail = args.tail,
                 .extra = args.extra,
                 .schedule = args.schedule,
                 .dim = problem.dim,
                 .heads = problem.q.heads,
                 .q_blocks = q_blocks,
                 .k_blocks = k_blocks,
                 .stretches = stretches};
  scan_tokens(queue, problem, workspace, scan, overrides);

  in_launches(0, problem.q_heads() * pairs, pairs_at_once, [&](i64 first, i64 count) {
    args.first_pair = scan.first = first;
    queue.launch({"sol_tokens", problem.kernel("sol_gather_"), {count * args.extra_tiles}, kPrepareThreads},
                 scan);
    attend_pairs(queue, problem, args, overrides, first, first + count);
  });
}

}  // namespace kitchen::attention
