// token_aug. Each pair of query blocks is one query, its centroid, against the keys that neither attends.
//
//   scan    the attention loop, twice: first it counts the scores into bins; then it admits the keys of the
//           top bins and averages the rest. Either way the keys are cut into stretches, to fill the GPU.
//   merge   adds those averages to the two blocks' tails
//   gather  makes tiles of the admitted keys, which attention then visits after the routed ones
#include "attention_loop.h"
#include "attention_rows.h"
#include "attention_work.h"

namespace kitchen::attention {
namespace {

// 96 bins of width 1/4, then 32 of width 2. Negative below the first.
KITCHEN_DEVICE float bin_of(float height) {
  return fmin(fmin(4 * height, fma(height, 0.5f, 84.0f)), kTokenBins - 1);
}

// Two counts to a word, which a stretch is too short to overflow. The same bin of neighbouring rows is in
// neighbouring banks.
using Histograms = u32[kTokenBins / 2][kTile];

template <int D>
class Scan {
 public:
  using TokenLoop = Loop<D, kTile>;

  KITCHEN_DEVICE Scan(const TokenArgs& args, Histograms& histograms)
      : args_(args),
        histograms_(histograms),
        item_(args.first + block_x()),
        weigher_(args.queries.scales + i64(query_tile()) * kTile + TokenLoop::first_row()) {
    const int each = ceil_div(args.k_blocks, args.stretches);
    first_ = stretch() * each;
    count_ = greater(lesser(args.k_blocks - first_, each), 0);
    head_ = query_tile() / ceil_div(pairs(), kTile);
    first_pair_ = query_tile() % ceil_div(pairs(), kTile) * kTile;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float* drift = args.statistics.drift;
      drift_[r] = drift ? drift_of_row<D>(queries(), row(r), weigher_.scale[r], drift + i64(head_) * D) : 0;
      floor_[r] = args.tokens.floors[flat_pair(row(r))] + drift_[r];
      cut_[r] = args.counting ? 0 : first_admitted_bin(r);
    }
  }

  KITCHEN_DEVICE void run() {
    for (int i = thread_index(); i < kTile * kTokenBins / 2; i += TokenLoop::kThreads)
      histograms_[i / 64][i % 64] = 0;
    auto average = TokenLoop::run(queries(), kTile, *this);
    if (args_.counting) {
      block_barrier();
      for (int i = thread_index(); i < kTile * kTokenBins; i += TokenLoop::kThreads) {
        const int row = i % kTile, bin = i / kTile;
        const u32 count = histograms_[bin / 2][row] >> 16 * (bin % 2) & 0xffff;
        if (count) atomic_add(args_.tokens.histograms + flat_pair(row) * kTokenBins + bin, count);
      }
    } else if (args_.tail.values) {
      store_part(average);
    }
  }

  KITCHEN_DEVICE int count() const { return count_; }
  KITCHEN_DEVICE int tile(int position) const { return first_ + position; }
  KITCHEN_DEVICE const i8* keys(int tile) const { return args_.keys.codes + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const u8* values(int tile) const { return args_.keys.values + index(tile) * (kTile * D); }
  KITCHEN_DEVICE const float* scales(int tile) const {
    return args_.keys.scales + index(tile) * kScalesPerTile;
  }

  KITCHEN_DEVICE bool weigh(IntegerSums* sums, const LaneScales (&scales)[1], int tile, Weights<1>& weights) {
    PerRow closed;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if (tile == first_ || tile % 32 == 0) {
        const i64 block = i64(head_) * args_.q_blocks + 2 * lesser(first_pair_ + row(r), pairs() - 1);
        routed_[r] = exists(r) ? args_.bitmap[block * 2 * ceil_div(args_.k_blocks, kTile) + tile / 32] : ~0u;
      }
      closed[r] = routed_[r] >> tile % 32 & 1 ? -kInfinity : 0;
    }
    weigher_.to_scores(sums, scales, [&](int, int r, int, Four& scores) KITCHEN_INLINE {
#pragma unroll
      for (int c = 0; c < 4; ++c) scores[c] += closed[r];
    });
    if (ballot(bit_cast<i32>(scales[0][0]) < 0)) {
      const float* bias = args_.keys.bias + (i64(head_ / args_.heads) * args_.k_blocks + tile) * kTile;
      adjust_scores<1>(sums, [&](int, int, int key, Four& scores) KITCHEN_INLINE {
        const Four more = load<Four>(bias + key);
#pragma unroll
        for (int c = 0; c < 4; ++c) scores[c] += more[c];
      });
    }
    if (args_.counting) {
      if (TokenLoop::first_channel() == 0) count_scores(sums);
      return false;
    }
    admit(sums, tile);
    if (!args_.tail.values) return false;
    weights = Weigher::general<1>(sums);
    return true;
  }

 private:
  KITCHEN_DEVICE int pairs() const { return ceil_div(args_.q_blocks, 2); }
  KITCHEN_DEVICE u32 query_tile() const { return item_ / args_.stretches; }
  KITCHEN_DEVICE int stretch() const { return item_ % args_.stretches; }
  KITCHEN_DEVICE const i8* queries() const { return args_.queries.codes + i64(query_tile()) * (kTile * D); }
  KITCHEN_DEVICE i64 index(int tile) const { return head_ * args_.k_blocks + tile; }
  static KITCHEN_DEVICE int row(int r) { return TokenLoop::first_row() + Mma::row(r); }
  KITCHEN_DEVICE bool exists(int r) const { return first_pair_ + row(r) < pairs(); }
  KITCHEN_DEVICE i64 flat_pair(int row) const {
    return head_ * pairs() + lesser(first_pair_ + row, pairs() - 1);
  }

  // Whole bins, from the top, while they fit.
  KITCHEN_DEVICE float first_admitted_bin(int r) const {
    const u32* histogram = args_.tokens.histograms + flat_pair(row(r)) * kTokenBins;
    u32 sum = 0, cut = kTokenBins;
#pragma unroll 8
    for (int bin = kTokenBins - 4; bin >= 0; bin -= 4) {
      const Chunk counts = load<Chunk>(histogram + bin);
#pragma unroll
      for (int i = 3; i >= 0; --i) sum += counts[i], cut -= sum <= u32(args_.tokens.budget);
    }
    return cut;
  }

  KITCHEN_DEVICE void count_scores(IntegerSums* scores) {
    adjust_scores<1>(scores, [&](int, int r, int, Four& four) KITCHEN_INLINE {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float height = four[c] - floor_[r];
        const u32 bin = fmax(bin_of(height), 0.0f);
        atomic_add(&histograms_[bin / 2][row(r)], height >= 0 ? 1 << 16 * (bin % 2) : 0);
      }
    });
  }

  // The same test as count_scores(), so a pair gets exactly as many keys as its bins promised.
  KITCHEN_DEVICE void admit(IntegerSums* scores, int tile) {
    const auto passes = [&](int r, float score) KITCHEN_INLINE {
      return score - floor_[r] >= 0 && bin_of(score - floor_[r]) >= cut_[r];
    };
    adjust_scores<1>(scores, [&](int, int r, int key, Four& four) KITCHEN_INLINE {
      if (!passes(r, fmax(fmax(four[0], four[1]), fmax(four[2], four[3])))) return;
      u32 chosen = 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (passes(r, four[c])) chosen |= 1 << c, four[c] = -kInfinity;
      }
      if (TokenLoop::first_channel()) return;
      const i64 pair = flat_pair(row(r));
      u32* to = args_.tokens.admitted + pair * args_.tokens.budget +
                atomic_add(args_.tokens.counts + pair, count_bits(chosen));
      for (; chosen; chosen &= chosen - 1) *to++ = tile * kTile + key + lowest_bit(chosen);
    });
  }

  KITCHEN_DEVICE void store_part(typename TokenLoop::Result& average) const {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float weight = average.finish(r) - drift_[r];
      if (!exists(r)) continue;
      const i64 part = flat_pair(row(r)) * args_.stretches + stretch();
      const int channel = TokenLoop::first_channel() + Mma::first_column();
      if (channel == 0) args_.parts.weights[part] = weight;
#pragma unroll
      for (int f = 0; f < TokenLoop::kChannels / 16; ++f) {
        Columns codes;
#pragma unroll
        for (int c = 0; c < kLaneColumns; ++c) codes[c] = average.code(f, r, c);
        store(args_.parts.values + part * D + channel + 16 * f, codes);
      }
    }
  }

  const TokenArgs& args_;
  Histograms& histograms_;
  const u32 item_;
  const Weigher weigher_;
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
  const u32 tiles = args.tokens.budget / kTile, tile = block_x(), pair = args.first + tile / tiles;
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
  const u32 head = pair / ceil_div(args.q_blocks, 2);
  const auto key_of = [&](int row) KITCHEN_INLINE { return sorted[first + row < count ? row : 0]; };
  const auto bias_of = [&](int row) KITCHEN_INLINE {
    const float bias = args.keys.bias[i64(head / args.heads) * args.k_blocks * kTile + key_of(row)];
    return first + row < count ? bias : -kInfinity;
  };
  const float low = bias_of(lane_index()), high = bias_of(lane_index() + 32);
  if (thread_index() < kTile) args.extra.bias[i64(tile) * kTile + thread_index()] = wave_index() ? high : low;

  const u32 key = key_of(own_row());
  const i64 source = i64(head) * args.k_blocks + key / kTile;
  const float scale = fabs(args.keys.scales[source * kScalesPerTile + key / 4 % 4]);
  const i8* codes =
      args.keys.codes + source * (kTile * D) + patch_offset(slot_of(key % kTile), own_channel(0), D);
  Row<D> row;
#pragma unroll
  for (int g = 0; g < D / 32; ++g) {
    const auto eight = load<Packed<i8, 8>>(codes + patch_offset(0, 32 * g, D));
#pragma unroll
    for (int i = 0; i < 8; ++i) row[g][i] = eight[i] * scale;
  }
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
  const float* scale = args.statistics.value_scale + i64(head) * 2 * args.dim;
  for (int channel = 4 * lane_index(); channel < args.dim; channel += 4 * kWaveSize) {
    Four codes = {};
#pragma unroll 4
    for (int i = 0; i < args.stretches; ++i) {
      const float weight = fast_exp2(args.parts.weights[parts + i] - top);
      const Four part = load<Four>(args.parts.values + (parts + i) * args.dim + channel);
#pragma unroll
      for (int c = 0; c < 4; ++c) codes[c] = fma(weight, part[c], codes[c]);
    }
    float* at = args.tail.values + i64(block) * args.dim + channel;
    Four tail = load<Four>(at);
    const Four middle = load<Four>(scale + channel), step = load<Four>(scale + args.dim + channel);
#pragma unroll
    for (int c = 0; c < 4; ++c)
      tail[c] = (tail[c] * fast_exp2(own - top) + middle[c] * of_parts + step[c] * codes[c]) * inverse;
    store(at, tail);
  }
  wave_barrier();
  if (lane_index() == 0) args.tail.weights[block] = top + fast_log2(total);
}

#define KITCHEN_DEFINE(D)                                              \
  KITCHEN_KERNEL(sol_scan_##D, loop_threads(D, kTile), 1, TokenArgs) { \
    static KITCHEN_SHARED Histograms histograms;                       \
    Scan<D>(args, histograms).run();                                   \
  }                                                                    \
  KITCHEN_KERNEL(sol_gather_##D, kPrepareThreads, 1, TokenArgs) { gather<D>(args); }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
