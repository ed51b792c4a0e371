// A tile of 64 rows in the registers of 256 threads, on its way to being summarized or quantized.
//
// Thread t holds row t / 4, and of every 32 channels the eight from 8 * (t % 4) on.
#pragma once

#include "common/mask.h"
#include "int8/args.h"
#include "kitchen/floats.h"

namespace kitchen::attention {

using Eight = Packed<float, 8>;

template <int D>
using Row = Packed<Eight, D / 32>;

KITCHEN_DEVICE int own_row() { return thread_index() / 4u; }
KITCHEN_DEVICE int own_channel(int group) { return 32 * group + thread_index() % 4u * 8; }

KITCHEN_DEVICE bool is_finite(float x) { return fabs(x) < kInfinity; }

// Unsigned numbers in the order of the floats that they stand for. 0 is below them all.
KITCHEN_DEVICE u32 to_ordered(float x) {
  const i32 bits = bit_cast<i32>(x);
  return bits ^ (bits >> 31 | 0x80000000u);
}
KITCHEN_DEVICE float from_ordered(u32 key) { return bit_cast<float>(key ^ (i32(~key) >> 31 | 0x80000000u)); }

KITCHEN_DEVICE int live_rows(int rows, const int* block_len, int tile) {
  const int present = lesser(rows - tile * kTile, kTile);
  return block_len ? lesser(greater(block_len[tile], 1), present) : present;
}

// Calls body(value, group, index) on each of the thread's values.
template <int Groups, class Body>
KITCHEN_DEVICE void for_each_value(Packed<Eight, Groups>& row, Body body) {
#pragma unroll
  for (int g = 0; g < Groups; ++g) {
#pragma unroll
    for (int i = 0; i < 8; ++i) body(row[g][i], g, i);
  }
}

// Calls body(value, entry) with each value's entry of a vector of channels.
template <int Groups, class Body>
KITCHEN_DEVICE void for_each_beside(Packed<Eight, Groups>& row, const float* vector, Body body) {
#pragma unroll
  for (int g = 0; g < Groups; ++g) {
    const Eight entries = load<Eight>(vector + own_channel(g));
#pragma unroll
    for (int i = 0; i < 8; ++i) body(row[g][i], entries[i]);
  }
}

// Zeros unless `live`, and from `channels` on.
template <int D>
KITCHEN_DEVICE Row<D> load_row(const View& view, int batch, int head, int row, int channels, bool live) {
  const i64 start = batch * view.batch_stride + head * view.head_stride + row * view.row_stride;
  Row<D> values = {};
  if (view.dtype == Dtype::f32) {
#pragma unroll
    for (int g = 0; g < D / 32; ++g) {
      if (live && own_channel(g) < channels)
        values[g] = load_floats<8>(Dtype::f32, view.data, start + own_channel(g));
    }
    return values;
  }
  Chunk pairs[D / 32] = {};
#pragma unroll
  for (int g = 0; g < D / 32; ++g) {
    if (live && own_channel(g) < channels)
      pairs[g] = load<Chunk>(static_cast<u16*>(view.data) + start + own_channel(g));
  }
#pragma unroll
  for (int g = 0; g < D / 32; ++g) values[g] = unpack_all<8>(view.dtype, pairs[g]);
  return values;
}

template <int D>
KITCHEN_DEVICE Row<D> load_channels(const float* vector) {
  Row<D> values;
#pragma unroll
  for (int g = 0; g < D / 32; ++g) values[g] = load<Eight>(vector + own_channel(g));
  return values;
}

// Reduces each channel over the tile's rows: add() in every thread, a barrier, then result() for a channel.
template <int D>
struct ColumnReduction {
  static constexpr int kWaves = kPrepareThreads / kWaveSize;
  float partial[kWaves][D];

  // At each of three exchanges a lane hands over half of its channels, and is left with one.
  template <class Combine, class Map>
  KITCHEN_DEVICE void add(const Row<D>& row, Combine combine, Map map) {
#pragma unroll
    for (int g = 0; g < D / 32; ++g) {
      Eight v;
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = map(row[g][i]);
      static_for<3>([&](auto step) KITCHEN_INLINE {
        constexpr int kHalf = 4 >> decltype(step)::value;
        const bool upper = lane_index() & 4 * kHalf;
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
          const float low = v[i], high = v[i + kHalf];
          v[i] = combine(upper ? high : low, shuffle_xor<4 * kHalf>(upper ? low : high));
        }
      });
      partial[wave_index()][own_channel(g) + lane_index() / 4] = v[0];
    }
  }

  template <class Combine>
  KITCHEN_DEVICE float result(int channel, Combine combine) const {
    float value = partial[0][channel];
#pragma unroll
    for (int wave = 1; wave < kWaves; ++wave) value = combine(value, partial[wave][channel]);
    return value;
  }
};

// The tile that a block of a preparing kernel works on. Heads come first, as in a fused projection.
struct Place {
  int batch, head, tile;
  i64 flat_head, flat_tile;
  int live, source_row;

  KITCHEN_DEVICE Place(const PrepareArgs& args, const Extent& extent, u32 tiles, u32 item) {
    head = item % extent.heads;
    tile = item / extent.heads % tiles + args.first_tile;
    batch = item / extent.heads / tiles;
    flat_head = i64(batch) * extent.heads + head;
    flat_tile = flat_head * extent.tiles() + tile;
    live = live_rows(extent.rows, args.block_len, tile);
    source_row = tile * kTile + own_row();
    if (args.order && is_live()) source_row = args.order[flat_head * extent.rows + source_row];
  }

  KITCHEN_DEVICE bool is_live() const { return own_row() < live; }

  template <int D>
  KITCHEN_DEVICE Row<D> load(const PrepareArgs& args, const View& view) const {
    return load_row<D>(view, batch, head, source_row - args.first_tile * kTile, args.channels, is_live());
  }
};

// What the biases say of a tile's keys.
struct Weighed {
  // Sol-Attn pools a block without its biases. That would bring a key with one below this back to life.
  static constexpr float kFaint = -30 * kLog2E;

  float own_bias = 0;
  bool own, biased, faint = false;
  int count;

  KITCHEN_DEVICE Weighed(const PrepareArgs& args, const Place& place) {
    if (!args.keys.bias) {
      own = place.is_live(), biased = true, count = place.live;
      return;
    }
    const float* bias = args.keys.bias + (i64(place.batch) * args.k_extent.tiles() + place.tile) * kTile;
    const float low = bias[lane_index()], high = bias[lane_index() + 32];
    own_bias = bias[own_row()];
    own = own_bias != -kInfinity;
    faint = ballot(is_faint(low) || is_faint(high));
    biased = ballot(low != 0 || high != 0);
    count = count_bits(ballot(low != -kInfinity)) + count_bits(ballot(high != -kInfinity));
  }

  static KITCHEN_DEVICE bool is_faint(float bias) { return bias < kFaint && bias != -kInfinity; }
};

#define KITCHEN_FOR_EACH_DIM(define) define(64) define(96) define(128) define(256)

}  // namespace kitchen::attention
