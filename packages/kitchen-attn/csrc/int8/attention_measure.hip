// The statistics of all of K and V: `summarize` reads each tile, and `measure` joins the tiles of a head.
#include "int8/codes.h"
#include "int8/outliers.h"

namespace kitchen::attention {
namespace {

// How much the thread's key needs to be set apart. It enters the key as a candidate.
template <int D>
KITCHEN_DEVICE int nominate(const PrepareArgs& args, const Place& place, const Weighed& weighed,
                            const Row<D>& k, Row<D>& v) {
  Candidates& candidates = args.survey.candidates[place.flat_head];
  float size = 0;
  for_each_value(v, [&](float& x, int, int) KITCHEN_INLINE { size += fabs(x); });
  size = reduce_lanes<4>(size, Sum()) * fast_rcp(candidates.usual_size);
  int level = weighed.own ? level_of_value(size) : 0;
  if (const bool small = weighed.own && is_small(size); ballot(small)) {
    float mean = 0, variance = 0;
#pragma unroll
    for (int g = 0; g < D / 32; ++g) {
      const auto beside = [&](int which) KITCHEN_INLINE {
        return load<Eight>(args.survey.vector(place.flat_head, which, D) + own_channel(g));
      };
      const Eight centre = beside(Survey::kMeanKey), query = beside(Survey::kMeanQuery),
                  spread = beside(Survey::kQueryVariance);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float x = k[g][i] - centre[i];
        mean = fma(x, query[i], mean), variance = fma(x * x, spread[i], variance);
      }
      mean = settled(mean), variance = settled(variance);
      schedule_barrier();
    }
    const float score = best_score(reduce_lanes<4>(mean, Sum()), reduce_lanes<4>(variance, Sum()));
    if (small) level = level_of_sink(score + weighed.own_bias - candidates.strong_score);
  }
  if (level && thread_index() % 4 == 0) {
    const u32 entry = atomic_add(&candidates.counts[level - 1], 1);
    if (entry < kMostApart) candidates.keys[level - 1][entry] = place.tile * kTile + own_row();
  }
  return level;
}

template <int D>
KITCHEN_DEVICE void stash_values(const PrepareArgs& args, const Place& place, const Row<D>& v) {
  const View& view = args.stash;
  const i64 start =
      place.batch * view.batch_stride + place.head * view.head_stride + place.source_row * view.row_stride;
  if (place.source_row >= args.k_extent.rows) return;
  with_dtype(view.dtype, [&](Dtype dtype) KITCHEN_INLINE {
#pragma unroll
    for (int g = 0; g < D / 32; ++g) store_floats(dtype, view.data, start + own_channel(g), v[g]);
  });
}

// Each block's mean key and mean value, and each channel's extreme values, level by level.
template <int D>
KITCHEN_DEVICE void summarize(const PrepareArgs& args) {
  static KITCHEN_SHARED ColumnReduction<D> key_sum, value_sum, highest, lowest;
  static KITCHEN_SHARED u8 levels[kTile];
  const Place place(args, args.k_extent, args.k_tiles, block_x());
  Row<D> k = place.load<D>(args, args.k), v = place.load<D>(args, args.v);
  const Weighed weighed(args, place);
  const Summaries& out = args.summaries;
  // Sol-Attn routes as if nothing were masked.
  const bool routing = out.value_means;
  const int level = nominate<D>(args, place, weighed, k, v);
  if (thread_index() % 4 == 0) levels[own_row()] = level;
  key_sum.add(k, Sum(),
              [&](float x) KITCHEN_INLINE { return weighed.own || (routing && is_finite(x)) ? x : 0; });
  if (args.stash.data) stash_values<D>(args, place, v);
  value_sum.add(v, Sum(), [&](float x) KITCHEN_INLINE { return weighed.own ? x : 0; });
  const auto add_extremes = [&](int wanted) KITCHEN_INLINE {
    const bool counts = weighed.own && level == wanted;
    highest.add(v, Max(), [&](float x) KITCHEN_INLINE { return counts ? x : -kInfinity; });
    lowest.add(v, Max(), [&](float x) KITCHEN_INLINE { return counts ? -x : -kInfinity; });
    block_barrier();
  };
  const int channel = thread_index();
  const auto send_extremes = [&](int wanted, bool spoilt) KITCHEN_INLINE {
    u32* extremes =
        reinterpret_cast<u32*>(args.survey.vector(place.flat_head, Survey::kExtremes + 2 * wanted, D));
    atomic_max(extremes + channel, to_ordered(spoilt ? kInfinity : highest.result(channel, Max())));
    atomic_max(extremes + D + channel, to_ordered(lowest.result(channel, Max())));
  };
  add_extremes(0);

  if (channel < D) {
    const int counted = routing ? place.live : weighed.count;
    if (channel == 0) out.counts[place.flat_tile] = weighed.count | counted << 8 | weighed.faint << 16;
    const i64 quad = (place.flat_head * (D / 4) + channel / 4) * args.k_extent.tiles() + place.tile;
    out.key_means[4 * quad + channel % 4] = key_sum.result(channel, Sum()) / greater(counted, 1);
    const float sum = value_sum.result(channel, Sum());
    if (routing) out.value_means[place.flat_tile * D + channel] = sum / greater(weighed.count, 1);
    if (weighed.count) send_extremes(0, sum != sum);
  }
  const int low = levels[lane_index()], high = levels[lane_index() + 32];
#pragma unroll 1
  for (int wanted = 1; wanted < kLevels; ++wanted) {
    if (!ballot(low == wanted || high == wanted)) continue;
    block_barrier();
    add_extremes(wanted);
    if (channel < D) send_extremes(wanted, false);
  }
}

// Whole levels are set apart, from the top, while they fit: which candidates asked first must not matter.
struct Choice {
  int levels_left = kLevels, count = 0, own_key = -1;

  KITCHEN_DEVICE explicit Choice(const Candidates& candidates) {
    for (; levels_left > 1; --levels_left) {
      const u32 more = candidates.counts[levels_left - 2], entry = lane_index() - count;
      if (more > u32(kMostApart - count)) break;
      if (entry < more) own_key = candidates.keys[levels_left - 2][entry];
      count += more;
    }
  }
};

// `pack` fills in the entries that are in use.
KITCHEN_DEVICE void list_apart(const MeasureArgs& args, i64 head, const Choice& choice) {
  const Apart& out = args.apart;
  for (int at = 16 * thread_index(); at < kTile * args.dim; at += 16 * kStatisticsThreads) {
    store(out.codes + head * kTile * args.dim + at, Chunk{});
    store(out.values + head * kMostApart * args.dim + at / 2, Chunk{});
  }
  if (wave_index()) return;
  int rank = 0;
  for (int other = 0; other < choice.count; ++other)
    rank += int(shuffle(choice.own_key, other)) < choice.own_key;
  out.keys[head * kMostApart + (choice.own_key < 0 ? lane_index() : rank)] = choice.own_key + 1;
  out.scales[head * kMostApart + lane_index()] = 0;
}

template <int D>
KITCHEN_DEVICE void rotate_drift(const float* drift, float* rotated) {
  Row<D> row = load_channels<D>(drift);
  rotate(row);
#pragma unroll
  for (int g = 0; g < D / 32; ++g) {
    if (thread_index() < 4) store(rotated + own_channel(g), row[g]);
  }
}

struct Range {
  float low, high;
};

// Of the values of the lowest `levels`.
KITCHEN_DEVICE Range range_of(const MeasureArgs& args, i64 head, int channel, int levels) {
  const float* extremes = args.survey.vector(head, Survey::kExtremes, args.dim) + channel;
  u32 top = 0, bottom = 0;
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const u32 high = bit_cast<u32>(extremes[2 * level * args.dim]),
              low = bit_cast<u32>(extremes[(2 * level + 1) * args.dim]);
    if (level < levels) top = greater(top, high), bottom = greater(bottom, low);
  }
  if (greater(top, bottom) <= to_ordered(-kInfinity)) return {};
  return {-from_ordered(bottom), from_ordered(top)};
}

KITCHEN_DEVICE void measure_values(const MeasureArgs& args, i64 head, int channel, int levels) {
  const auto [low, high] = range_of(args, head, channel, levels);
  const float step = (0.5f * high - 0.5f * low) / 126.5f, middle = 0.5f * high + 0.5f * low;
  float* scale = args.statistics.value_scale + head * 2 * args.dim + channel;
  // Zero is one of the levels. If it were not, rounding 16-bit values would have a bias, which a long average
  // does not shrink.
  scale[0] = step > 0x1p-22f * fabs(middle) ? round_even(middle / step) * step : middle;
  scale[args.dim] = step + (step - step);  // An infinite step becomes NaN.
  if (!args.next_steps) return;
  const Range all = range_of(args, head, channel, kLevels);
  args.next_steps[head * args.dim + channel] = fmax(1.1f * fmax(all.high, -all.low) / 127, 1e-8f);
}

// A block of threads to a head, and a wave to four channels. It leaves the key means centred on their mean.
KITCHEN_DEVICE void measure(const MeasureArgs& args) {
  static KITCHEN_SHARED Packed<float, 256> drift;
  const i64 head = block_x();
  const Statistics& out = args.statistics;
  const bool routing = args.summaries.value_means;
  const Choice choice(args.survey.candidates[head]);
  list_apart(args, head, choice);
  if (thread_index() < args.dim) measure_values(args, head, thread_index(), choice.levels_left);
  if (thread_index() < args.dim + 4) out.value_sums[head * (args.dim + 4) + thread_index()] = 0;

  for (int channel = 4 * wave_index(); channel < args.dim; channel += 4 * kStatisticsThreads / kWaveSize) {
    const i64 at = head * args.dim + channel;
    float* means = args.summaries.key_means + at * args.blocks;
    Four mu = {}, mean = {}, variance = {};
    float total = 0;
#pragma unroll 4
    for (int j = lane_index(); j < args.blocks; j += kWaveSize) {
      const Four x = load<Four>(means + 4 * j);
      const u32 counts = args.summaries.counts[head * args.blocks + j];
      // A mean that includes masked keys counts only where there is no other.
      const float weight = float(counts & 0xff) * ((counts & 0xff) < (counts >> 8 & 0xff) ? 0x1p-30f : 1.0f);
      total += weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) mu[i] += x[i], mean[i] = fma(weight, x[i], mean[i]);
    }
    total = fmax(reduce_lanes(total, Sum()), 0x1p-40f);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      mu[i] = reduce_lanes(mu[i], Sum()) / args.blocks;
      mean[i] = reduce_lanes(mean[i], Sum()) / total;
    }
#pragma unroll 4
    for (int j = lane_index(); routing && j < args.blocks; j += kWaveSize) {
      Four x = load<Four>(means + 4 * j);
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] -= mu[i], variance[i] = fma(x[i], x[i], variance[i]);
      store(means + 4 * j, x);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      variance[i] = reduce_lanes(variance[i], Sum()) / args.blocks;
      if (lane_index()) continue;
      const float centre = args.given_centre       ? args.given_centre[at + i]
                           : routing && !out.drift ? mu[i]
                                                   : mean[i];
      out.centre[at + i] = centre;
      if (out.drift)
        drift[channel + i] =
            (mu[i] - centre) * args.survey.vector(head, Survey::kKeyFactor, args.dim)[channel + i];
      if (routing) out.variance[at + i] = variance[i];
      if (args.next_centre) args.next_centre[at + i] = mean[i];
    }
  }
  if (!out.drift) return;
  block_barrier();
  if (wave_index()) return;
#define KITCHEN_ROTATE(D) \
  if (args.dim == D) rotate_drift<D>(drift.values, out.drift + head * D);
  KITCHEN_FOR_EACH_DIM(KITCHEN_ROTATE)
}

}  // namespace

KITCHEN_KERNEL(attention_measure, kStatisticsThreads, 1, MeasureArgs) { measure(args); }

#define KITCHEN_DEFINE(D)                                                                  \
  KITCHEN_KERNEL(attention_summarize_##D, kPrepareThreads, D > 128 ? 1 : 3, PrepareArgs) { \
    summarize<D>(args);                                                                    \
  }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
