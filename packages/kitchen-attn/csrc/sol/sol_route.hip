// Sol-Attn's routing, in fp32: which key blocks each query block attends exactly, and what the rest add up
// to.
//
// A wave takes four query blocks of one head, and 128 key blocks at a time, four to a lane.
#include "common/mask.h"
#include "int8/rows.h"

namespace kitchen::attention {
namespace {

constexpr int kEach = 4, kStretch = kEach * kWaveSize;
static_assert(kRouteRows == 4);

struct Scratch {
  Packed<float, kRouteRows * 256> centroids;
  union {
    Four weights[kStretch];
    Packed<u32, 256> histograms[kRouteRows];
  };
};

struct Scores {
  float p[kRouteRows][kEach];
};

class Router {
 public:
  KITCHEN_DEVICE Router(const RouteArgs& args, u32 group, Scratch& scratch) : args_(args), scratch_(scratch) {
    const u32 groups = ceil_div(args.q_blocks, kRouteRows);
    head_ = group / groups;
    first_ = group % groups * kRouteRows;
    own_apart_ = args.apart_keys[head_ * kMostApart + lane_index()] - 1;
    const float* variance = args.variance + head_ * args.dim;
#pragma unroll
    for (int r = 0; r < kRouteRows; ++r) {
      float spread = 0;
      for (int d = 4 * lane_index(); d < args.dim; d += 4 * kWaveSize) {
        const Four c = load<Four>(args.summaries.centroids + flat(r) * args.dim + d),
                   v = load<Four>(variance + d);
        store(centroid(r, d), c);
#pragma unroll
        for (int i = 0; i < 4; ++i) spread = fma(c[i] * c[i], v[i], spread);
      }
      threshold_[r] =
          args.top_count < 0 ? args.tau * fast_sqrt(reduce_lanes(spread, Sum()) + 1e-6f) : kInfinity;
      top_[r] = best_[r / 2] = kLowest;
    }
    wave_barrier();
  }

  KITCHEN_DEVICE void run() {
    // Top-k finds its threshold a byte at a time. Every pass runs the same code, and so sees the same scores.
    u32 prefix[kRouteRows] = {};
    int wanted[kRouteRows] = {args_.top_count, args_.top_count, args_.top_count, args_.top_count};
    for (int shift = args_.top_count > 0 ? 24 : -8; shift >= -8; shift -= 8) {
      if (shift >= 0) clear_histograms();
      for (int first = 0; first < args_.k_blocks; first += kStretch) {
        Scores scores = score(first);
        if (shift >= 0) {
          count_digits(first, scores, prefix, shift);
        } else {
          route(first, scores);
          if (args_.tail.values) pool(first, scores);
        }
      }
      if (shift >= 0) choose_digits(prefix, wanted, shift);
    }
    finish();
  }

 private:
  // Rows past the last block repeat it, which also gives an odd last block its partner.
  KITCHEN_DEVICE int block(int r) const { return lesser(first_ + r, args_.q_blocks - 1); }
  KITCHEN_DEVICE bool exists(int r) const { return first_ + r < args_.q_blocks; }
  KITCHEN_DEVICE i64 flat(int r) const { return head_ * args_.q_blocks + block(r); }
  KITCHEN_DEVICE float* centroid(int r, int d) const { return scratch_.centroids.values + (d + r) * 4; }
  KITCHEN_DEVICE bool is_sink(int j) const { return j >= args_.sinks[0] && j < args_.sinks[1]; }
  static KITCHEN_DEVICE int key_block(int first, int u) { return first + u * kWaveSize + lane_index(); }

  KITCHEN_DEVICE Scores score(int first) const {
    Scores scores = {};
    const float* means = args_.summaries.key_means + head_ * args_.dim * args_.k_blocks;
    u32 at[kEach];
#pragma unroll
    for (int u = 0; u < kEach; ++u) at[u] = 4 * lesser(key_block(first, u), args_.k_blocks - 1);
    for (int d = 0; d < args_.dim; d += 16) {
      Four k[4][kEach];
#pragma unroll
      for (int i = 0; i < 4 * kEach; ++i) {
        k[i / kEach][i % kEach] = load<Four>(means + (d + i / kEach * 4) * args_.k_blocks + at[i % kEach]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kRouteRows; ++i) {
        const int quad = i / kRouteRows, r = i % kRouteRows;
        const Four c = load<Four>(centroid(r, d + 4 * quad));
#pragma unroll
        for (int e = 0; e < 4 * kEach; ++e) {
          scores.p[r][e % kEach] = fma(c[e / kEach], k[quad][e % kEach][e / kEach], scores.p[r][e % kEach]);
        }
      }
    }
    return scores;
  }

  KITCHEN_DEVICE void clear_histograms() {
#pragma unroll
    for (int r = 0; r < kRouteRows; ++r) store(&scratch_.histograms[r][8 * lane_index()], Packed<u32, 8>{});
    wave_barrier();
  }

  KITCHEN_DEVICE void count_digits(int first, const Scores& scores, const u32* prefix, int shift) {
#pragma unroll
    for (int i = 0; i < kRouteRows * kEach; ++i) {
      const int r = i / kEach, j = key_block(first, i % kEach);
      const u32 digits = (to_ordered(scores.p[r][i % kEach]) ^ prefix[r]) >> shift;
      if (j < args_.k_blocks && !is_sink(j) && digits < 256) atomic_add(&scratch_.histograms[r][digits], 1);
    }
  }

  // The next digit of the `wanted`-th largest score. A lane looks at eight digits.
  KITCHEN_DEVICE void choose_digits(u32* prefix, int* wanted, int shift) {
    wave_barrier();
#pragma unroll
    for (int r = 0; r < kRouteRows; ++r) {
      const auto counts = load<Packed<int, 8>>(&scratch_.histograms[r][8 * lane_index()]);
      int sum = 0, above = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += counts[i];
      static_for<5>([&](auto bit) KITCHEN_INLINE {
        constexpr int kMask = 1 << decltype(bit)::value;
        const int other = shuffle_xor<kMask>(sum);
        above += lane_index() & kMask ? 0 : other;
        sum += other;
      });
      u32 found = 0;
#pragma unroll
      for (int i = 7; i >= 0; --i) {
        if (above < wanted[r] && wanted[r] <= above + counts[i])
          found = (wanted[r] - above) << 8 | (8 * lane_index() + i);
        above += counts[i];
      }
      found = reduce_lanes(found, Max());
      wanted[r] = found >> 8;
      prefix[r] |= (found & 0xff) << shift;
      threshold_[r] = from_ordered(prefix[r]);
    }
    wave_barrier();
  }

  // Records the exact blocks, and leaves the log2 weights of the pooled ones in `scores`.
  KITCHEN_DEVICE void route(int first, Scores& scores) {
    const Routes& out = args_.routes;
    const int words = 2 * ceil_div(args_.k_blocks, kTile);
#pragma unroll
    for (int u = 0; u < kEach; ++u) {
      const int j = key_block(first, u), word = first / kWaveSize + u;
      const u32 counts = j < args_.k_blocks ? args_.summaries.counts[head_ * args_.k_blocks + j] : 0;
      const int weighed = counts & 0xff;
      if (!out.lists) {
#pragma unroll
        for (int r = 0; r < kRouteRows; ++r) scores.p[r][u] = weighed ? scores.p[r][u] : -kInfinity;
        continue;
      }
      const bool always = is_sink(j) || !weighed || weighed < int(counts >> 8 & 0xff) || counts >> 16;
      bool exact[kRouteRows];
#pragma unroll
      for (int r = 0; r < kRouteRows; ++r) {
        const float p = scores.p[r][u];
        const int i = block(r);
        exact[r] = always || p > threshold_[r] || (args_.top_count > 0 && p == threshold_[r]) ||
                   (j >= i + args_.band_before && j <= i + args_.band_after) ||
                   (i >= args_.sinks[2] && i < args_.sinks[3]);
      }
#pragma unroll
      for (int r = 0; r < kRouteRows; ++r) {
        const u32 listed = ballot(exact[r] && weighed);
        if (exact[r] && weighed && exists(r)) {
          out.lists[flat(r) * args_.k_blocks + listed_[r] + count_bits(listed & ((1u << lane_index()) - 1))] =
              j;
        }
        listed_[r] += count_bits(listed);
        const bool by_tokens = args_.tokens.budget && !exact[r] && !exact[r ^ 1];
        const u32 bits = ballot(args_.tokens.budget ? !by_tokens : exact[r]);
        if (lane_index() == 0 && word < words && exists(r)) out.bitmap[flat(r) * words + word] = bits;
        // token_aug would weigh each key of the block singly, so one that is set apart is as good as
        // admitted.
        const u32 with_apart = ballot(exact[r] || by_tokens || args_.attends_all_apart),
                  home = u32(own_apart_) / kTile;
        if (home / kWaveSize == u32(word)) attends_apart_ |= (with_apart >> home % kWaveSize & 1) << r;
        float& p = scores.p[r][u];
        if (by_tokens) best_[r / 2] = fmax(best_[r / 2], p);
        p = exact[r] || by_tokens ? -kInfinity : p + fast_log2(weighed);
      }
    }
  }

  // An online softmax over the blocks' mean values. Here a lane owns four channels of every 128.
  KITCHEN_DEVICE void pool(int first, const Scores& scores) {
    Four weights[kEach];
#pragma unroll
    for (int r = 0; r < kRouteRows; ++r) {
      const float* p = scores.p[r];
      const float top = fmax(top_[r], reduce_lanes(fmax(fmax(p[0], p[1]), fmax(p[2], p[3])), Max()));
      const float factor = fast_exp2(top_[r] - top);
      top_[r] = top;
      total_[r] *= factor;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[i / 4][r][i % 4] *= factor;
#pragma unroll
      for (int u = 0; u < kEach; ++u) total_[r] += weights[u][r] = fast_exp2(p[u] - top);
    }
#pragma unroll
    for (int u = 0; u < kEach; ++u) store(&scratch_.weights[key_block(0, u)], weights[u]);
    wave_barrier();
    const int count = lesser(args_.k_blocks - first, kStretch);
    const float* means = args_.summaries.value_means + (head_ * args_.k_blocks + first) * args_.dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 channel = 128 * half + 4 * lane_index();
      if (channel >= u32(args_.dim)) continue;
      for (int j = 0; j < count; j += 16) {
        Four v[16];
#pragma unroll
        for (int i = 0; i < 16; ++i)
          v[i] = load<Four>(means + lesser(j + i, count - 1) * args_.dim + channel);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const Four w = load<Four>(&scratch_.weights[j + i]);
#pragma unroll
          for (int e = 0; e < 16; ++e)
            sums_[half][e / 4][e % 4] = fma(w[e / 4], v[i][e % 4], sums_[half][e / 4][e % 4]);
        }
      }
    }
    wave_barrier();
  }

  KITCHEN_DEVICE void finish() {
#pragma unroll
    for (int r = 0; r < kRouteRows; ++r) {
      if (!exists(r)) continue;
      const u32 apart = ballot(attends_apart_ >> r & 1);
      if (args_.routes.lists && lane_index() == 0)
        args_.routes.counts[flat(r)] = listed_[r], args_.routes.apart[flat(r)] = apart;
      if (args_.tokens.budget && r % 2 == 0) start_pair(r);
      if (!args_.tail.values) continue;
      const float total = reduce_lanes(total_[r], Sum()), inverse = total == 0 ? 0 : fast_rcp(total);
      if (args_.tail.weights && lane_index() == 0) args_.tail.weights[flat(r)] = top_[r] + fast_log2(total);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int channel = 128 * half + 4 * lane_index();
        Four average;
#pragma unroll
        for (int i = 0; i < 4; ++i) average[i] = sums_[half][r][i] * inverse;
        if (channel < args_.dim) store(args_.tail.values + flat(r) * args_.dim + channel, average);
      }
    }
  }

  KITCHEN_DEVICE void start_pair(int r) {
    const Tokens& out = args_.tokens;
    const i64 pair = head_ * ceil_div(args_.q_blocks, 2) + (first_ + r) / 2;
    const float best = reduce_lanes(best_[r / 2], Max());
    if (lane_index() == 0) out.floors[pair] = best - 8, out.counts[pair] = 0;
    store(out.histograms + pair * kTokenBins + 4 * lane_index(), Chunk{});
    for (int d = 4 * lane_index(); d < args_.dim; d += 4 * kWaveSize) {
      Four mean = load<Four>(centroid(r, d));
      const Four other = load<Four>(centroid(r + 1, d));
#pragma unroll
      for (int i = 0; i < 4; ++i) mean[i] = 0.5f * (mean[i] + other[i]);
      store(out.centroids + pair * args_.dim + d, mean);
    }
  }

  const RouteArgs& args_;
  Scratch& scratch_;
  i64 head_;
  int first_, listed_[kRouteRows] = {};
  int own_apart_;          // this lane's entry of the keys that are set apart
  u32 attends_apart_ = 0;  // bit r: whether query block r attends to it
  float threshold_[kRouteRows], top_[kRouteRows], total_[kRouteRows] = {}, best_[kRouteRows / 2];
  float sums_[2][kRouteRows][4] = {};
};

}  // namespace

KITCHEN_KERNEL(sol_route, kRouteWaves* kWaveSize, 1, RouteArgs) {
  static KITCHEN_SHARED Scratch scratch[kRouteWaves];
  const i64 group = args.first_group + i64(block_x()) * kRouteWaves + wave_index();
  if (group < args.groups) Router(args, group, scratch[wave_index()]).run();
}

}  // namespace kitchen::attention
