// The first look at a head: its keys' biases, and what a sample of 128 rows of Q, K and V says of the rest.
//
// The sample decides only how 8 bits are spent. No choice made here changes what is computed.
//
// A block takes a key head, a wave eight of the sample's rows, and a lane eight channels.
#include "common/mask.h"
#include "int8/outliers.h"
#include "int8/rows.h"

namespace kitchen::attention {
namespace {

constexpr int kWaves = kStatisticsThreads / kWaveSize, kWaveRows = 8, kSampled = kWaves * kWaveRows;
// A key whose bias is this far below the highest counts as masked.
constexpr float kMaskingGap = 500 * kLog2E;
// A channel up to this many times the usual size costs little, since the rotation spreads it.
constexpr float kHarmlessSize = 4;

// Gives all threads the combination of one value from each wave.
class Reducer {
 public:
  template <class Combine>
  KITCHEN_DEVICE float scalar(float value, Combine combine) {
    if (lane_index() == 0) scalars_[wave_index()] = value;
    block_barrier();
    value = reduce_lanes<kWaves>(scalars_[lane_index() % kWaves], combine);
    block_barrier();
    return value;
  }

  KITCHEN_DEVICE Eight sum(const Eight& own) {
    store(&partial_[wave_index()][8 * lane_index()], own);
    block_barrier();
    if (thread_index() < 256) {
      float total = 0;
#pragma unroll
      for (int wave = 0; wave < kWaves; ++wave) total += partial_[wave][thread_index()];
      totals_[thread_index()] = total;
    }
    block_barrier();
    return load<Eight>(&totals_[8 * lane_index()]);
  }

 private:
  Packed<float, 256> partial_[kWaves], totals_;
  float scalars_[kWaves];
};

class KeyBiases {
 public:
  KITCHEN_DEVICE KeyBiases(const SurveyArgs& args, int batch, Reducer& reducer) : args_(args), batch_(batch) {
    const int keys = args.source.k_extent.rows;
    span = lesser(keys, args.source.k_tiles * kTile);
    if (!args.key_mask.data) return;
    float top = -kInfinity;
    for (int key = thread_index(); key < keys; key += kStatisticsThreads) top = fmax(top, at(key));
    floor_ = reducer.scalar(reduce_lanes(top, Max()), Max()) - kMaskingGap;
    // Counted from each end, so that both are maxima.
    u32 from_start = 0, from_end = 0;
    for (int key = thread_index(); key < keys; key += kStatisticsThreads) {
      if (at(key) != -kInfinity) from_start = key + 1, from_end = greater<u32>(from_end, keys - key);
    }
    const auto largest = [&](u32 own) KITCHEN_INLINE {
      const auto as_integers = [](float a, float b)
                                   KITCHEN_INLINE { return bit_cast<u32>(a) < bit_cast<u32>(b) ? b : a; };
      return uniform(bit_cast<int>(reducer.scalar(bit_cast<float>(reduce_lanes(own, Max())), as_integers)));
    };
    if (const int end = largest(from_start)) first = keys - largest(from_end), span = end - first;
  }

  KITCHEN_DEVICE float at(int key) const {
    const PrepareArgs& source = args_.source;
    const Mask& mask = args_.key_mask;
    if (key % kTile >= live_rows(source.k_extent.rows, source.block_len, key / kTile)) return -kInfinity;
    const float bias = mask.data ? load_bias(mask, batch_ * mask.batch_stride + key) : 0;
    return bias < floor_ ? -kInfinity : bias;
  }

  int first = 0, span;  // the keys at hand, less those without weight at either end

 private:
  const SurveyArgs& args_;
  const int batch_;
  float floor_ = -kInfinity;
};

// Lane l looks after this row of the sample.
KITCHEN_DEVICE int own_sample() { return wave_index() * kWaveRows + lane_index() % kWaveRows; }

// One row from each 128th of the span, at a place in it that varies, so as not to keep step with a pattern.
KITCHEN_DEVICE int sampled_row(int span) {
  return u64(own_sample() * kSampled + own_sample() * 37 % kSampled) * u32(span) / (kSampled * kSampled);
}

struct Moments {
  Eight mean, variance;
};

// A wave's rows. Those not counted, and what is not finite, are zero.
struct Sample {
  Eight rows[kWaveRows];
  const u32 counted;

  KITCHEN_DEVICE Sample(const View& view, int channels, int batch, int own_head, int own_row, bool counts)
      : counted(ballot(counts) & 0xff) {
    const bool present = 8 * lane_index() < channels;
    i64 starts[kWaveRows];
#pragma unroll
    for (int i = 0; i < kWaveRows; ++i) {
      starts[i] = batch * view.batch_stride + shuffle(own_head, i) * view.head_stride +
                  shuffle(own_row, i) * view.row_stride + (present ? 8 * lane_index() : 0);
      rows[i] = {};
    }
    with_dtype(view.dtype, [&](Dtype dtype) KITCHEN_INLINE {
#pragma unroll
      for (int i = 0; i < kWaveRows; ++i) rows[i] = load_floats<8>(dtype, view.data, starts[i]);
    });
    for_each([&](float& x, int i, int) KITCHEN_INLINE { x = present && has(i) && is_finite(x) ? x : 0; });
  }

  KITCHEN_DEVICE bool has(int i) const { return counted >> i & 1; }
  KITCHEN_DEVICE float count(Reducer& reducer) const {
    return fmax(reducer.scalar(count_bits(counted), Sum()), 1);
  }

  template <class Body>
  KITCHEN_DEVICE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 8 * kWaveRows; ++i) body(rows[i / 8][i % 8], i / 8, i % 8);
  }

  // It leaves the rows centred.
  KITCHEN_DEVICE Moments centre(Reducer& reducer, float count) {
    const auto mean_of = [&](auto term) KITCHEN_INLINE {
      Eight sum = {};
      for_each([&](float& x, int, int c) KITCHEN_INLINE { sum[c] += term(x); });
      sum = reducer.sum(sum);
#pragma unroll
      for (int c = 0; c < 8; ++c) sum[c] *= fast_rcp(count);
      return sum;
    };
    const Eight mean = mean_of([](float x) KITCHEN_INLINE { return x; });
    for_each([&](float& x, int i, int c) KITCHEN_INLINE { x = has(i) ? x - mean[c] : 0; });
    return {mean, mean_of([](float x) KITCHEN_INLINE { return x * x; })};
  }

  // The sum over the channels of term(x, channel), for the row that this lane looks after.
  template <class Term>
  KITCHEN_DEVICE float row_sum(Term term) {
    float own = 0;
#pragma unroll
    for (int i = 0; i < kWaveRows; ++i) {
      float sum = 0;
#pragma unroll
      for (int c = 0; c < 8; ++c) sum += term(rows[i][c], c);
      sum = reduce_lanes(sum, Sum());
      own = lane_index() % kWaveRows == i ? sum : own;
    }
    return own;
  }
};

KITCHEN_DEVICE float sum_over_sample(Reducer& reducer, float own) {
  return reducer.scalar(reduce_lanes<kWaveRows>(own, Sum()), Sum());
}

// Each channel's root mean square around `centre`, divided by the lower quartile of those that are not zero.
KITCHEN_DEVICE Eight relative_sizes(const Moments& moments, const Eight& centre) {
  Eight sizes;
  int count = 0;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const float offset = moments.mean[c] - centre[c];
    sizes[c] = fast_sqrt(fma(offset, offset, moments.variance[c]));
    count += count_bits(ballot(sizes[c] > 0));
  }
  u32 quartile = 0;
  for (u32 bit = 1 << 30; bit >= 1 << 19; bit /= 2) {
    int below = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c)
      below += count_bits(ballot(sizes[c] > 0 && bit_cast<u32>(sizes[c]) < (quartile | bit)));
    if (4 * below < count) quartile |= bit;
  }
#pragma unroll
  for (int c = 0; c < 8; ++c) sizes[c] *= fast_rcp(bit_cast<float>(quartile));
  return sizes;
}

// What to divide a large channel by: until it is harmless, or no larger than it then is on the other side.
KITCHEN_DEVICE float excess(float size, float other) {
  return fmin(fmax(fmin(fast_sqrt(size * fast_rcp(other)), size / kHarmlessSize), 1), 0x1p20f);
}

KITCHEN_DEVICE void survey(const SurveyArgs& args) {
  static KITCHEN_SHARED Reducer reducer;
  const PrepareArgs& source = args.source;
  const u32 flat_head = block_x(), heads = source.k_extent.heads, group = source.q_extent.heads / heads;
  const int batch = flat_head / heads, head = flat_head % heads, dim = args.dim;
  const auto put = [&](int which, const Eight& values) KITCHEN_INLINE {
    if (8 * thread_index() < dim)
      store(source.survey.vector(flat_head, which, dim) + 8 * thread_index(), values);
  };

  const KeyBiases biases(args, batch, reducer);
  const int padded = source.k_extent.tiles() * kTile;
  for (i64 key = i64(head) * kStatisticsThreads + thread_index(); key < padded;
       key += i64(heads) * kStatisticsThreads)
    source.keys.bias[i64(batch) * padded + key] = biases.at(key);
  for (int which = Survey::kExtremes; which < Survey::kVectors; ++which) put(which, {});

  const int query = sampled_row(lesser(source.q_extent.rows, source.q_tiles * kTile));
  Sample q(source.q, source.channels, batch, head * group + own_sample() % group, query,
           query % kTile < live_rows(source.q_extent.rows, source.block_len, query / kTile));
  const Moments of_q = q.centre(reducer, q.count(reducer));
  Moments scoring;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    scoring.mean[c] = of_q.mean[c] * source.score_scale;
    scoring.variance[c] = of_q.variance[c] * source.score_scale * source.score_scale;
  }
  put(Survey::kMeanQuery, scoring.mean);
  put(Survey::kQueryVariance, scoring.variance);

  const int key = biases.first + sampled_row(biases.span);
  const float bias = biases.at(key);
  const bool weighed = bias != -kInfinity;
  Sample k(source.k, source.channels, batch, head, key, weighed);
  const float keys = k.count(reducer);
  const Moments of_k = k.centre(reducer, keys);
  put(Survey::kMeanKey, of_k.mean);
  const float score =
      best_score(k.row_sum([&](float x, int c) KITCHEN_INLINE { return x * scoring.mean[c]; }),
                 k.row_sum([&](float x, int c) KITCHEN_INLINE { return x * x * scoring.variance[c]; }));
  const float usual_score = sum_over_sample(reducer, weighed ? (score + bias) / keys : 0);

  Sample v(source.v, source.channels, batch, head, key, weighed);
  const float size = v.row_sum([](float x, int) KITCHEN_INLINE { return fabs(x); });
  const bool sized = size > 1e-30f && size < kInfinity;
  const float log_size =
      sum_over_sample(reducer, sized ? fast_log2(size) : 0) / sum_over_sample(reducer, sized);
  if (wave_index()) return;

  if (Candidates& candidates = source.survey.candidates[flat_head]; thread_index() < kLevels - 1) {
    candidates.counts[thread_index()] = 0;
    if (thread_index() == 0) {
      candidates.usual_size = fast_exp2(log_size);
      candidates.strong_score =
          usual_score + strong_lead(args.key_mask.data ? biases.span : source.k_extent.rows);
    }
  }
  Eight centre = of_k.mean, key_factor, query_factor;
  if (args.given_centre && 8 * lane_index() < dim)
    centre = load<Eight>(args.given_centre + i64(flat_head) * dim + 8 * lane_index());
  const Eight q_sizes = relative_sizes(of_q, {}), k_sizes = relative_sizes(of_k, centre);
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const float in_q = excess(q_sizes[c], k_sizes[c]), in_k = excess(k_sizes[c], q_sizes[c]);
    key_factor[c] = in_q / in_k, query_factor[c] = in_k / in_q;
  }
  put(Survey::kKeyFactor, key_factor);
  put(Survey::kQueryFactor, query_factor);
}

}  // namespace

KITCHEN_KERNEL(attention_survey, kStatisticsThreads, 1, SurveyArgs) { survey(args); }

}  // namespace kitchen::attention
