// token_aug. Each pair of query blocks is one query, its centroid, against the keys that neither attends.
//
//   scan    the attention loop, twice: first it counts the scores into bins; then it admits the keys of the
//           top bins and averages the rest. Either way the keys are cut into stretches, to fill the GPU.
//   merge   adds those averages to the two blocks' tails
//   gather  makes tiles of the admitted keys, which attention then visits after the routed ones
#include "int8/codes.h"
#include "int8/loop.h"
#include "int8/work.h"

namespace kitchen::attention {
namespace {

// 96 bins of width 1/4, then 32 of width 2. Nothing here rounds, so start_of() is its exact inverse.
KITCHEN_DEVICE float bin_of(float height) {
  return fmin(fmin(4 * height, floor(0.5f * height) + 84), kTokenBins - 1);
}
KITCHEN_DEVICE float start_of(float bin) { return fmax(bin / 4, 2 * (bin - 84)); }

KITCHEN_DEVICE float score_of(const IntegerSums* scores, int r, int i) {
  return bit_cast<float>(scores[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns]);
}

constexpr u32 kQueueLength = kTokenBins / 2 * kTile - 1;

union Scratch {
  // Two counts to a word, which a stretch is too short to overflow. The same bin of neighbouring rows is in
  // neighbouring banks.
  u32 histograms[kTokenBins / 2][kTile];
  // Admitted keys, as 64 * key + row, wait here so that the loop does not wait for global memory.
  struct {
    u32 queued, queue[kQueueLength];
  };
};

template <int D>
class Scan {
 public:
  using TokenLoop = Loop<D, kTile>;

  KITCHEN_DEVICE Scan(const TokenArgs& args, Scratch& scratch)
      : args_(args),
        scratch_(scratch),
        item_(args.first + block_x()),
        row_scales_(args.queries.scales + i64(query_tile()) * kTile + TokenLoop::first_row()) {
    const int each = ceil_div(args.k_blocks, args.stretches);
    first_ = stretch() * each;
    count_ = greater(lesser(args.k_blocks - first_, each), 0);
    head_ = query_tile() / ceil_div(pairs(), kTile);
    first_pair_ = query_tile() % ceil_div(pairs(), kTile) * kTile;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float* drift = args.statistics.drift;
      drift_[r] = drift ? drift_of_row<D>(queries(), row(r), row_scales_[r], drift + i64(head_) * D) : 0;
      floor_[r] = args.tokens.floors[flat_pair(row(r))] + drift_[r];
      cut_[r] = args.counting ? 0 : least_admitted_height(r);
    }
  }

  KITCHEN_DEVICE void run() {
    for (int i = thread_index(); i < kTile * kTokenBins / 2; i += TokenLoop::kThreads)
      scratch_.histograms[i / 64][i % 64] = 0;
    auto average = TokenLoop::run(queries(), kTile, *this);
    if (!args_.counting && args_.tail.values) store_part(average);
    block_barrier();
    const int entries = args_.counting ? kTile * kTokenBins : lesser(+kQueueLength, scratch_.queued);
    for (int i = thread_index(); i < entries; i += TokenLoop::kThreads) {
      if (args_.counting) {
        const int row = i % kTile, bin = i / kTile;
        const u32 count = scratch_.histograms[bin / 2][row] >> 16 * (bin % 2) & 0xffff;
        if (count) atomic_add(args_.tokens.histograms + flat_pair(row) * kTokenBins + bin, count);
      } else {
        append(scratch_.queue[i]);
      }
    }
  }

  KITCHEN_DEVICE int count() const { return count_; }
  KITCHEN_DEVICE int tile(int position) const { return first_ + position; }
  KITCHEN_DEVICE const i8* keys(int tile) const { return args_.keys.codes + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const u8* values(int tile) const { return args_.keys.values + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const float* scales(int tile) const {
    return args_.keys.scales + index(tile) * kScalesPerTile;
  }

  template <class Take>
  KITCHEN_DEVICE void weigh(IntegerSums* sums, const LaneScales (&scales)[1], int tile, Take take) {
    PerRow closed;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if (tile == first_ || tile % 32 == 0) {
        const i64 block = i64(head_) * args_.q_blocks + 2 * lesser(first_pair_ + row(r), pairs() - 1);
        routed_[r] = exists(r) ? args_.bitmap[block * 2 * ceil_div(args_.k_blocks, kTile) + tile / 32] : ~0u;
      }
      closed[r] = routed_[r] >> tile % 32 & 1 ? -kInfinity : 0;
    }
    row_scales_.to_scores(sums, scales);
    adjust_scores<1>(sums, [&](int, int r, u32, Four& scores) KITCHEN_INLINE { add_to(scores, closed[r]); });
    if (has_bias(scales)) {
      const float* bias = args_.keys.bias + (i64(head_ / args_.heads) * args_.k_blocks + tile) * kTile;
      adjust_scores<1>(sums, [&](int, int, i64 key, Four& scores)
                                 KITCHEN_INLINE { add_to(scores, load<Four>(bias + key)); });
      hide_keys<1>(sums, {ApartKeys(args_.apart_keys, head_).rows_of(tile)});
    }
    if (args_.counting && TokenLoop::first_channel() == 0) count_scores(sums);
    if (uniform(opaque(args_.counting))) return;
    admit(sums, tile);
    if (!args_.tail.values) return;
    Exponents<1> exponents;
    exponents.fit(sums);
    take(exponents.apply(sums));
  }

 private:
  KITCHEN_DEVICE int pairs() const { return ceil_div(args_.q_blocks, 2); }
  KITCHEN_DEVICE u32 query_tile() const { return item_ / args_.stretches; }
  KITCHEN_DEVICE int stretch() const { return item_ % args_.stretches; }
  KITCHEN_DEVICE const i8* queries() const { return args_.queries.codes + i64(query_tile()) * (kTile * D); }
  KITCHEN_DEVICE i64 index(int tile) const { return head_ * args_.k_blocks + tile; }
  static KITCHEN_DEVICE int row(int r) { return TokenLoop::first_row() + opaque(Mma::row(r)); }
  KITCHEN_DEVICE bool exists(int r) const { return first_pair_ + row(r) < pairs(); }
  KITCHEN_DEVICE i64 flat_pair(int row) const {
    return head_ * pairs() + lesser(first_pair_ + row, pairs() - 1);
  }

  // Whole bins, from the top, while they fit. If none does: NaN, which no height reaches.
  KITCHEN_DEVICE float least_admitted_height(int r) const {
    const u32* histogram = args_.tokens.histograms + flat_pair(row(r)) * kTokenBins;
    u32 sum = 0, cut = kTokenBins;
#pragma unroll 8
    for (int bin = kTokenBins - 4; bin >= 0; bin -= 4) {
      const Chunk counts = load<Chunk>(histogram + bin);
#pragma unroll
      for (int i = 3; i >= 0; --i) sum += counts[i], cut -= sum <= u32(args_.tokens.budget);
    }
    return cut < kTokenBins ? start_of(cut) : __builtin_nanf("");
  }

  KITCHEN_DEVICE void count_scores(const IntegerSums* scores) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32* const own = &scratch_.histograms[0][row(r)];
#pragma unroll
      for (int i = 0; i < kFragments * kLaneColumns; ++i) {
        const float height = score_of(scores, r, i) - floor_[r];
        const u32 bin = fmax(bin_of(height), 0.0f);
        if (height >= 0) atomic_add(own + bin / 2 * kTile, 1 << 16 * (bin % 2));
      }
    }
  }

  // The heights are those of count_scores(), so a pair gets exactly as many keys as its bins promised.
  KITCHEN_DEVICE void admit(IntegerSums* scores, int tile) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 chosen = 0;
#pragma unroll
      for (int i = 0; i < kFragments * kLaneColumns; ++i) {
        const float score = score_of(scores, r, i);
        const bool passes = score - floor_[r] >= cut_[r];
        chosen = opaque(chosen | u32(passes) << i);
        scores[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns] =
            opaque(bit_cast<u32>(passes ? -kInfinity : score));
      }
      if (!chosen || TokenLoop::first_channel()) continue;
      for (u32 at = atomic_add(&scratch_.queued, count_bits(chosen)); chosen; chosen &= chosen - 1, ++at) {
        const u32 i = lowest_bit(chosen),
                  key = tile * kTile + lane_first_key() + key_at(i / kLaneColumns, i % kLaneColumns);
        if (at < kQueueLength) {
          scratch_.queue[at] = key * kTile + row(r);
        } else {
          append(key * kTile + row(r));
        }
      }
    }
  }

  KITCHEN_DEVICE void append(u32 entry) const {
    const i64 pair = flat_pair(entry % kTile);
    args_.tokens.admitted[pair * args_.tokens.budget + atomic_add(args_.tokens.counts + pair, 1)] =
        entry / kTile;
  }

  KITCHEN_DEVICE void store_part(typename TokenLoop::Result& average) const {
    average.finish(args_.statistics, head_, D, TokenLoop::first_channel());
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float weight = average.weight(r) - drift_[r];
      if (!exists(r)) continue;
      const i64 part = flat_pair(row(r)) * args_.stretches + stretch();
      const int channel = TokenLoop::first_channel() + Mma::first_column();
      if (channel == 0) args_.parts.weights[part] = weight;
#pragma unroll
      for (int f = 0; f < TokenLoop::kChannels / 16; ++f) {
        Columns values;
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) values[c] = average.value(f, r, c);
        store(args_.parts.values + part * D + channel + 16 * f, values);
      }
    }
  }

  const TokenArgs& args_;
  Scratch& scratch_;
  const u32 item_;
  const RowScales row_scales_;
  u32 head_, routed_[kLaneRows] = {};
  int first_, count_, first_pair_;
  PerRow drift_, floor_, cut_;
};

// A block to each extra tile. The keys go in ascending order, so that the result does not depend on timing.
template <int D>
KITCHEN_DEVICE void gather(const TokenArgs& args) {
  static KITCHEN_SHARED Packed<u32, kPrepareThreads> admitted;
  static KITCHEN_SHARED u32 sorted[kTile];
  static KITCHEN_SHARED Packed<u32, 16> maxima;
  static KITCHEN_SHARED Packed<u8, kTile * D> transposed;
  const u32 tiles = args.tokens.budget / kTile, tile = block_x();
  const Schedule::Entry entry = args.schedule.at(args.first + tile / tiles);
  const u32 head = entry.head, pair = head * args.schedule.pairs + entry.pair;
  const int count = uniform(args.tokens.counts[pair]), first = tile % tiles * kTile;
  if (first >= count) return;
  const u32 own =
      thread_index() < count ? args.tokens.admitted[i64(pair) * args.tokens.budget + thread_index()] : ~0u;
  admitted[thread_index()] = own;
  block_barrier();
  u32 place = -first;
  for (int i = 0; i < count; i += 4) {
    const Chunk others = load<Chunk>(&admitted[i]);
    place += (others[0] < own) + (others[1] < own) + (others[2] < own) + (others[3] < own);
  }
  if (thread_index() < count && place < kTile) sorted[place] = own;
  block_barrier();

  // Rows past the last key repeat the first, and have no weight.

  const auto key_of = [&](int row) KITCHEN_INLINE { return sorted[first + row < count ? row : 0]; };
  const auto bias_of = [&](int row) KITCHEN_INLINE {
    const float bias = args.keys.bias[i64(head / args.heads) * args.k_blocks * kTile + key_of(row)];
    return first + row < count ? bias : -kInfinity;
  };
  const float low = bias_of(lane_index()), high = bias_of(lane_index() + 32);
  if (thread_index() < kTile) args.extra.bias[i64(tile) * kTile + thread_index()] = wave_index() ? high : low;

  const u32 key = key_of(own_row());
  const i64 source = i64(head) * args.k_blocks + key / kTile;
  Row<D> row = load_key<D>(args.keys, i64(head) * args.k_blocks, key);
  const u8* values =
      args.keys.values + source * (kTile * D) + patch_offset(slot_of(own_channel(0)), key % kTile, kTile);
  store_values<D>(args.extra, tile, transposed.values, [&](int g, int i) KITCHEN_INLINE {
    return values[patch_offset(slot_of(32 * g + i), 0, kTile)];
  });
  store_keys<D>(args.extra, tile, row, ballot(low != 0 || high != 0), maxima.values);
}

}  // namespace

// A wave to a query block.
KITCHEN_KERNEL(sol_merge, kWaveSize, 1, TokenArgs) {
  const u32 block = block_x(), head = block / args.q_blocks;
  const i64 parts = (i64(head) * ceil_div(args.q_blocks, 2) + block % args.q_blocks / 2) * args.stretches;
  const float own = args.tail.weights[block];
  float top = fmax(own, kLowest);
  for (int i = 0; i < args.stretches; ++i) top = fmax(top, args.parts.weights[parts + i]);
  float of_parts = 0;
  for (int i = 0; i < args.stretches; ++i) of_parts += fast_exp2(args.parts.weights[parts + i] - top);
  const float total = of_parts + fast_exp2(own - top), inverse = total == 0 ? 0 : fast_rcp(total);
  for (int channel = 4 * lane_index(); channel < args.dim; channel += 4 * kWaveSize) {
    Four sum = {};
#pragma unroll 4
    for (int i = 0; i < args.stretches; ++i) {
      const float weight = fast_exp2(args.parts.weights[parts + i] - top);
      const Four part = load<Four>(args.parts.values + (parts + i) * args.dim + channel);
#pragma unroll
      for (int c = 0; c < 4; ++c) sum[c] = fma(weight, part[c], sum[c]);
    }
    float* at = args.tail.values + i64(block) * args.dim + channel;
    Four tail = load<Four>(at);
#pragma unroll
    for (int c = 0; c < 4; ++c) tail[c] = (tail[c] * fast_exp2(own - top) + sum[c]) * inverse;
    store(at, tail);
  }
  wave_barrier();
  if (lane_index() == 0) args.tail.weights[block] = top + fast_log2(total);
}

#define KITCHEN_DEFINE(D)                                                                         \
  KITCHEN_KERNEL(sol_scan_##D, loop_threads(D, kTile), D > 128 ? 0 : D > 64 ? 2 : 3, TokenArgs) { \
    static KITCHEN_SHARED Scratch scratch;                                                        \
    Scan<D>(args, scratch).run();                                                                 \
  }                                                                                               \
  KITCHEN_KERNEL(sol_gather_##D, kPrepareThreads, 1, TokenArgs) { gather<D>(args); }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
