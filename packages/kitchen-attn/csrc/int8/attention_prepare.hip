// From Q, K and V to their quantized tiles: clear, summarize, measure, pack.
#include "common/mask.h"
#include "int8/rows.h"

namespace kitchen::attention {
namespace {

// What the biases say of a tile's keys.
struct Weighed {
  bool own, biased;
  int count;

  KITCHEN_DEVICE Weighed(const PrepareArgs& args, const Place& place) {
    if (!args.keys.bias) {
      own = place.is_live(), biased = true, count = place.live;
      return;
    }
    const float* bias = args.keys.bias + (i64(place.batch) * args.k_extent.tiles() + place.tile) * kTile;
    const float low = bias[lane_index()], high = bias[lane_index() + 32];
    own = bias[own_row()] != -kInfinity;
    biased = ballot(low != 0 || high != 0);
    count = count_bits(ballot(low != -kInfinity)) + count_bits(ballot(high != -kInfinity));
  }
};

// Each block's mean key and mean value, and each channel's extreme values.
template <int D>
KITCHEN_DEVICE void summarize(const PrepareArgs& args) {
  static KITCHEN_SHARED ColumnReduction<D> key_sum, value_sum, highest, lowest;
  const Place place(args, args.k_extent, args.k_tiles, block_x());
  const Row<D> k = place.load<D>(args, args.k), v = place.load<D>(args, args.v);
  const Weighed weighed(args, place);
  const Summaries& out = args.summaries;
  // Sol-Attn routes as if nothing were masked.
  const bool routing = out.value_means;
  key_sum.add(k, Sum(),
              [&](float x) KITCHEN_INLINE { return weighed.own || (routing && is_finite(x)) ? x : 0; });
  value_sum.add(v, Sum(), [&](float x) KITCHEN_INLINE { return weighed.own ? x : 0; });
  highest.add(v, Max(), [&](float x) KITCHEN_INLINE { return weighed.own ? x : -kInfinity; });
  lowest.add(v, Max(), [&](float x) KITCHEN_INLINE { return weighed.own ? -x : -kInfinity; });
  block_barrier();

  const int channel = thread_index();
  if (channel >= D) return;
  const int counted = routing ? place.live : weighed.count;
  if (channel == 0) out.counts[place.flat_tile] = weighed.count | counted << 8;
  const i64 quad = (place.flat_head * (D / 4) + channel / 4) * args.k_extent.tiles() + place.tile;
  out.key_means[4 * quad + channel % 4] = key_sum.result(channel, Sum()) / greater(counted, 1);
  const float sum = value_sum.result(channel, Sum());
  if (routing) out.value_means[place.flat_tile * D + channel] = sum / greater(weighed.count, 1);
  if (!weighed.count) return;
  u32* extremes = reinterpret_cast<u32*>(args.statistics.value_scale) + place.flat_head * 2 * D + channel;
  atomic_max(extremes, to_ordered(sum == sum ? highest.result(channel, Max()) : kInfinity));
  atomic_max(extremes + D, to_ordered(lowest.result(channel, Max())));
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

KITCHEN_DEVICE void measure_values(const MeasureArgs& args, i64 head, int channel) {
  float* scale = args.statistics.value_scale + head * 2 * args.dim + channel;
  const u32 top = bit_cast<u32>(scale[0]), bottom = bit_cast<u32>(scale[args.dim]);
  const float high = top ? from_ordered(top) : 0, low = top ? -from_ordered(bottom) : 0;
  const float step = (0.5f * high - 0.5f * low) / 126.5f, middle = 0.5f * high + 0.5f * low;
  // Zero is one of the levels. If it were not, rounding 16-bit values would have a bias, which a long average
  // does not shrink.
  const float level = step > 0x1p-22f * fabs(middle) ? round_even(middle / step) * step : middle;
  const i64 at = head * args.dim + channel;
  const float poison = step - step;
  scale[0] = args.given_steps ? 0 : level;
  scale[args.dim] = (args.given_steps ? fmax(args.given_steps[at], 1e-8f) : step) + poison;
  if (args.next_steps) args.next_steps[at] = fmax(1.1f * fmax(high, -low) / 127, 1e-8f);
}

// A block of threads to a head, and a wave to four channels. It leaves the key means centred on their mean.
KITCHEN_DEVICE void measure(const MeasureArgs& args) {
  static KITCHEN_SHARED Packed<float, 256> drift;
  const i64 head = block_x();
  const Statistics& out = args.statistics;
  const bool routing = args.summaries.value_means;
  if (thread_index() < args.dim) measure_values(args, head, thread_index());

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
      const float weight = float(counts & 0xff) * ((counts & 0xff) < counts >> 8 ? 0x1p-30f : 1.0f);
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
      drift[channel + i] = mu[i] - centre;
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

template <int D>
KITCHEN_DEVICE void pack_queries(const PrepareArgs& args, const Place& place, ColumnReduction<D>& sum) {
  Row<D> row = place.load<D>(args, args.q);
  if (args.summaries.centroids) {
    sum.add(row, Sum(), [](float x) KITCHEN_INLINE { return is_finite(x) ? x : 0; });
    block_barrier();
    if (thread_index() < D) {
      const float mean = sum.result(thread_index(), Sum()) / place.live;
      args.summaries.centroids[place.flat_tile * D + thread_index()] = mean * args.score_scale;
    }
  }
  const bool first = thread_index() % 4 == 0;
  if (args.queries.shifts) {
    const int key_head = place.head / (args.q_extent.heads / args.k_extent.heads);
    const float* centre = args.statistics.centre + (i64(place.batch) * args.k_extent.heads + key_head) * D;
    float shift = 0;
    for_each_beside(row, centre, [&](float& x, float c) KITCHEN_INLINE { shift = fma(x, c, shift); });
    shift = reduce_lanes<4>(shift, Sum()) * args.score_scale;
    if (first && place.source_row < args.q_extent.rows) {
      args.queries.shifts[place.flat_head * args.q_extent.rows + place.source_row] = shift;
    }
  }
  rotate(row);
  const float largest = bit_cast<float>(reduce_lanes<4>(largest_bits(row), Max()));
  const float factor = (args.score_scale < 0 ? -127.0f : 127.0f) * fast_rcp(largest);
  store_codes(args.queries.codes + place.flat_tile * kTile * D, own_row(), row, factor);
  if (first) {
    args.queries.scales[place.flat_tile * kTile + own_row()] =
        largest * (fabs(args.score_scale) * (1.0f / (127 * rotation_gain(D))));
  }
}

template <int D>
KITCHEN_DEVICE void pack_keys(const PrepareArgs& args, const Place& place, u32* maxima) {
  Row<D> row = place.load<D>(args, args.k);
  const float* centre = args.statistics.centre + (place.flat_head >> args.twice) * D;
  const Weighed weighed(args, place);
  for_each_beside(row, centre, [&](float& x, float c) KITCHEN_INLINE { x = weighed.own ? x - c : 0; });
  rotate(row);
  store_keys<D>(args.keys, place.flat_tile, row, weighed.biased, maxima);
}

// The code of a key without weight is never used, so it may be anything.
template <int D>
KITCHEN_DEVICE void pack_values(const PrepareArgs& args, const Place& place, u8* shared, float* scale) {
  const Row<D> row = place.load<D>(args, args.v);
  if (const int channel = thread_index(); channel < D) {
    const float* measured = args.statistics.value_scale + (place.flat_head >> args.twice) * 2 * D + channel;
    const float* given = args.given_steps;
    scale[channel] = given ? 0 : measured[0];
    if (args.twice) scale[channel] += measured[D] * (place.head ? 0.25f : -0.25f);
    scale[D + channel] =
        1 / (given ? fmax(given[place.flat_head * D + channel], 1e-8f) : fmax(measured[D], 1e-37f));
  }
  block_barrier();

  store_values<D>(args.keys, place.flat_tile, shared, [&](int g, int i) KITCHEN_INLINE {
    const Eight middle = load<Eight>(scale + own_channel(g)),
                factor = load<Eight>(scale + D + own_channel(g));
    const float code = fmin(fmax((row[g][i] - middle[i]) * factor[i], -127.0f), 127.0f);
    return u8(bit_cast<u32>(code + (kRounder + 128)));
  });
}

// The grid holds the tiles of V and K, last first since those may still be in the cache, and then Q's.
template <int D>
KITCHEN_DEVICE void pack(const PrepareArgs& args) {
  static KITCHEN_SHARED ColumnReduction<D> sum;
  static KITCHEN_SHARED Packed<u8, kTile * D> transposed;
  static KITCHEN_SHARED Packed<float, 2 * D> scale;
  static KITCHEN_SHARED Packed<u32, 16> maxima;
  const u32 key_items = args.batch * args.k_extent.heads * args.k_tiles, item = block_x();
  if (item >= 2 * key_items) {
    pack_queries<D>(args, Place(args, args.q_extent, args.q_tiles, item - 2 * key_items), sum);
    return;
  }
  const Place place(args, args.k_extent, args.k_tiles, key_items - 1 - item / 2);
  if (item % 2) {
    pack_keys<D>(args, place, maxima.values);
  } else {
    pack_values<D>(args, place, transposed.values, scale.values);
  }
}

}  // namespace

KITCHEN_KERNEL(attention_clear, kPrepareThreads, 1, ClearArgs) {
  const i64 index = i64(block_x()) * kPrepareThreads + thread_index();
  if (index < args.extreme_count) args.extremes[index] = 0;
  if (index >= args.bias_count) return;
  const u32 tiles = ceil_div(args.keys, kTile), flat_tile = index / kTile;
  const int tile = flat_tile % tiles, row = index % kTile;
  const Mask& mask = args.key_mask;
  float bias = row < live_rows(args.keys, args.block_len, tile) ? 0 : -kInfinity;
  if (mask.data && bias == 0)
    bias = load_bias(mask, flat_tile / tiles * mask.batch_stride + tile * kTile + row);
  args.bias[index] = bias;
}

KITCHEN_KERNEL(attention_measure, kStatisticsThreads, 1, MeasureArgs) { measure(args); }

// Given a number of blocks to fit, NVIDIA's compiler takes all of their registers for `pack`, and then
// spills.
#define KITCHEN_DEFINE(D)                                                                  \
  KITCHEN_KERNEL(attention_summarize_##D, kPrepareThreads, D > 128 ? 1 : 3, PrepareArgs) { \
    summarize<D>(args);                                                                    \
  }                                                                                        \
  KITCHEN_KERNEL(attention_pack_##D, kPrepareThreads, 0, PrepareArgs) { pack<D>(args); }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
