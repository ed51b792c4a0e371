// With reordered rows, each key block is pooled into the one key that scores as the block does, to first
// order around the head's mean query a. With pi = softmax(a . k) within the block, that is the key sum pi k,
// the value sum pi v, and as its bias the entropy of pi. Keys that are set apart are left out: every row
// attends to them.
#include "int8/apart.h"
#include "int8/rows.h"

namespace kitchen::attention {
namespace {

template <int D>
KITCHEN_DEVICE void pool(const PoolArgs& args) {
  static KITCHEN_SHARED ColumnReduction<D> key_sum, value_sum;
  static KITCHEN_SHARED float scores[kTile];
  const PrepareArgs& source = args.source;
  const Place place(source, source.k_extent, source.k_tiles, block_x());
  Row<D> k = place.load<D>(source, source.k);

  float score = 0;
  for_each_beside(k, args.mean_queries + place.flat_head * D,
                  [&](float& x, float a) KITCHEN_INLINE { score = fma(x, a, score); });
  score = reduce_lanes<4>(score, Sum());
  const bool is_apart = ApartKeys(source.apart.keys, place.flat_head).entry_of(place.tile, own_row()) >= 0;
  score = place.is_live() && !is_apart ? score : kLowest;
  if (thread_index() % 4 == 0) scores[own_row()] = score;
  block_barrier();

  float low = scores[lane_index()], high = scores[lane_index() + 32];
  const float top = reduce_lanes(fmax(low, high), Max());
  low = fmax(low - top, -200.0f), high = fmax(high - top, -200.0f);
  const float total = reduce_lanes(fast_exp2(low) + fast_exp2(high), Sum());
  const float entropy =
      fast_log2(total) - reduce_lanes(low * fast_exp2(low) + high * fast_exp2(high), Sum()) / total;
  const auto weighted = [share = fast_exp2(score - top) / total](float x)
                            KITCHEN_INLINE { return x * share; };
  key_sum.add(k, Sum(), weighted);
  value_sum.add(place.load<D>(source, source.v), Sum(), weighted);
  block_barrier();

  const int thread = thread_index(), padded = round_up(source.k_tiles, kTile);
  if (thread < D) {
    args.keys[place.flat_tile * D + thread] = key_sum.result(thread, Sum());
    args.values[place.flat_tile * D + thread] = value_sum.result(thread, Sum());
  }
  if (thread == 0 || (place.tile == source.k_tiles - 1 && place.tile + thread < padded)) {
    float* bias = args.bias + place.flat_head * 2 * padded + place.tile + thread;
    // Each copy has half of the weight.
    bias[0] = bias[padded] = thread || top == kLowest ? -kInfinity : entropy - 1;
  }
}

}  // namespace

// A block to a head, and a thread to a channel. `source.channels` is D.
KITCHEN_KERNEL(sol_mean_query, kPrepareThreads, 1, PoolArgs) {
  const Extent extent = args.source.q_extent;
  const int dim = args.source.channels;
  if (thread_index() >= dim) return;
  const float* centroids =
      args.source.summaries.centroids + i64(block_x()) * extent.tiles() * dim + thread_index();
  float sum = 0;
#pragma unroll 8
  for (int tile = 0; tile < extent.tiles(); ++tile)
    sum = fma(centroids[tile * dim], live_rows(extent.rows, nullptr, tile), sum);
  args.mean_queries[i64(block_x()) * dim + thread_index()] = sum / extent.rows;
}

#define KITCHEN_DEFINE(D) \
  KITCHEN_KERNEL(sol_pool_##D, kPrepareThreads, 1, PoolArgs) { pool<D>(args); }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
