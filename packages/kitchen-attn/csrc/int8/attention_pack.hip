// Rounds Q, K and V into their tiles, and keeps the keys that are set apart in 16 bits.
#include "int8/apart.h"
#include "int8/codes.h"

namespace kitchen::attention {
namespace {

template <int D>
KITCHEN_DEVICE void balance(Row<D>& row, const Survey& survey, i64 key_head, int which) {
  for_each_beside(row, survey.vector(key_head, which, D), [](float& x, float f) KITCHEN_INLINE { x *= f; });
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
  const i64 key_head = u32(place.flat_head) / u32(args.q_extent.heads / args.k_extent.heads);
  if (args.queries.shifts) {
    const float* centre = args.statistics.centre + key_head * D;
    float shift = 0;
    for_each_beside(row, centre, [&](float& x, float c) KITCHEN_INLINE { shift = fma(x, c, shift); });
    shift = reduce_lanes<4>(shift, Sum()) * args.score_scale;
    if (first && place.source_row < args.q_extent.rows) {
      args.queries.shifts[place.flat_head * args.q_extent.rows + place.source_row] = shift;
    }
  }
  balance<D>(row, args.survey, key_head, Survey::kQueryFactor);
  rotate(row);
  const float largest = bit_cast<float>(reduce_lanes<4>(largest_bits(row), Max()));
  const float factor = (args.score_scale < 0 ? -127.0f : 127.0f) * fast_rcp(largest);
  store_codes(args.queries.codes + place.flat_tile * kTile * D, own_row(), row, factor);
  if (first) {
    args.queries.scales[place.flat_tile * kTile + own_row()] =
        largest * (fabs(args.score_scale) * (1.0f / (127 * rotation_gain(D))));
  }
}

// Moves a rotated key from the thread's row to its entry, unless that is -1.
template <int D>
KITCHEN_DEVICE void set_key_apart(const Apart& apart, i64 head, int entry, Row<D>& row) {
  const float largest = bit_cast<float>(reduce_lanes<4>(largest_bits(row), Max()));
  if (entry < 0) return;
  const float factor = 127.0f * fast_rcp(largest);
  i8* const codes = apart.codes + head * kTile * D;
  if (thread_index() % 4 == 0) apart.scales[head * kMostApart + entry] = largest * (1.0f / 127);
  store_codes(codes, entry, row, factor);
  for_each_value(row, [&](float& x, int, int)
                          KITCHEN_INLINE { x = fma(x, factor, kRounder - fma(x, factor, kRounder)); });
  store_codes(codes, kMostApart + entry, row, kFineCodes);
  row = {};
}

// Without a view of K, the tile is packed already, and is packed again only if it has a key to set apart.
template <int D>
KITCHEN_DEVICE void pack_keys(const PrepareArgs& args, const Place& place, u32* maxima) {
  const ApartKeys apart(args.apart.keys, place.flat_head);
  Row<D> row;
  if (args.k.data) {
    row = place.load<D>(args, args.k);
  } else {
    if (!apart.in_tile(place.tile)) return;
    row = load_key<D>(args.keys, place.flat_tile, own_row());
  }
  const Weighed weighed(args, place);
  if (args.k.data) {
    const i64 head = place.flat_head >> args.twice;
    for_each_beside(row, args.statistics.centre + head * D,
                    [&](float& x, float c) KITCHEN_INLINE { x = weighed.own ? x - c : 0; });
    balance<D>(row, args.survey, head, Survey::kKeyFactor);
    rotate(row);
  }
  const bool has_apart = apart.in_tile(place.tile);
  if (has_apart) set_key_apart<D>(args.apart, place.flat_head, apart.entry_of(place.tile, own_row()), row);
  store_keys<D>(args.keys, place.flat_tile, row, weighed.biased || has_apart, maxima);
}

// Adds each channel's bytes in a transposed tile to its sum. Being integers, they may come in any order.
template <int D>
KITCHEN_DEVICE void add_to_sums(u32* sums, const u8* tile) {
  if (const int channel = thread_index(); channel < D) {
    u32 sum = 0;
#pragma unroll
    for (int key = 0; key < kTile; key += 16) {
      const Chunk bytes = load<Chunk>(tile + patch_offset(slot_of(channel), key, kTile));
#pragma unroll
      for (int i = 0; i < 4; ++i) sum = add_bytes(bytes[i], sum);
    }
    atomic_add(sums + channel, sum);
  }
}

template <int D>
KITCHEN_DEVICE void pack_values(const PrepareArgs& args, const Place& place, u8* shared, float* scale) {
  const ApartKeys apart(args.apart.keys, place.flat_head);
  const Row<D> row = place.load<D>(args, args.v);
  const Weighed weighed(args, place);
  if (const int channel = thread_index(); channel < D) {
    const float* measured = args.statistics.value_scale + (place.flat_head >> args.twice) * 2 * D + channel;
    scale[channel] = measured[0];
    if (args.twice) scale[channel] += measured[D] * (place.head ? 0.25f : -0.25f);
    scale[D + channel] = 1 / fmax(measured[D], 1e-37f);
  }
  const int entry = apart.entry_of(place.tile, own_row());
  const int count = weighed.count - count_bits(apart.in_tile(place.tile));
  if (entry >= 0) {
#pragma unroll
    for (int g = 0; g < D / 32; ++g)
      store_floats(Dtype::bf16, args.apart.values,
                   (place.flat_head * kMostApart + entry) * D + own_channel(g), row[g]);
  }
  block_barrier();

  // A key that the loop leaves out has the byte 0, and so adds nothing to the sums.
  const float most = weighed.own && entry < 0 ? 127.0f : -128.0f;
  store_values<D>(args.keys, place.flat_tile, shared, [&](int g, int i) KITCHEN_INLINE {
    const Eight middle = load<Eight>(scale + own_channel(g)),
                factor = load<Eight>(scale + D + own_channel(g));
    const float code = fmin(fmax((row[g][i] - middle[i]) * factor[i], -127.0f), most);
    return u8(bit_cast<u32>(code + (kRounder + 128)));
  });
  if (args.twice) return;
  u32* const sums = args.statistics.value_sums + place.flat_head * (D + 4);
  add_to_sums<D>(sums, shared);
  if (thread_index() == 0) atomic_add(sums + D, count);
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
  } else if (args.v.data) {
    pack_values<D>(args, place, transposed.values, scale.values);
  }
}

}  // namespace

// Given a number of blocks to fit, NVIDIA's compiler takes all of their registers, and then spills.
#define KITCHEN_DEFINE(D) \
  KITCHEN_KERNEL(attention_pack_##D, kPrepareThreads, 0, PrepareArgs) { pack<D>(args); }
KITCHEN_FOR_EACH_DIM(KITCHEN_DEFINE)

}  // namespace kitchen::attention
