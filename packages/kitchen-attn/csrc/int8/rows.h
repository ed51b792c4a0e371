// A tile of 64 rows in the registers of 256 threads, on its way to being summarized or quantized.
//
// Thread t holds row t / 4, and of every 32 channels the eight from 8 * (t % 4) on.
#pragma once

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

// How much rotate() multiplies a dot product by.
KITCHEN_DEVICE constexpr int rotation_gain(int dim) { return dim == 96 ? 32 : dim; }

// An orthogonal transform that spreads a large channel over all: fixed signs, then Hadamard matrices within
// the thread's eights, across its groups, and across the row's four threads.
template <int Groups>
KITCHEN_DEVICE void rotate(Packed<Eight, Groups>& row) {
  constexpr u64 kSigns = 0x6d1c'b247'e85a'3c96;
  for_each_value(row, [](float& x, int g, int i) KITCHEN_INLINE { x = kSigns >> (8 * g + i) & 1 ? -x : x; });
  constexpr int kSpan = rotation_gain(32 * Groups) / 4;
#pragma unroll
  for (int stride = 1; stride < kSpan; stride *= 2) {
#pragma unroll
    for (int i = 0; i < 8 * Groups; ++i) {
      if (i & stride) continue;
      float &a = row[i / 8][i % 8], &b = row[(i + stride) / 8][(i + stride) % 8];
      const float sum = a + b;
      b = a - b;
      a = sum;
    }
  }
  for_each_value(row,
                 [](float& x, int, int) KITCHEN_INLINE { x = fma(x, -2.0f, reduce_lanes<4>(x, Sum())); });
}

// The bits of the largest magnitude, which unlike fmax keep a NaN. After rotate(), one fills its eight.
template <int Groups>
KITCHEN_DEVICE u32 largest_bits(Packed<Eight, Groups>& row) {
  float largest = 1e-30f;
  for_each_value(row, [&](float& x, int, int) KITCHEN_INLINE { largest = fmax(largest, fabs(x)); });
  u32 bits = bit_cast<u32>(largest);
#pragma unroll
  for (int g = 0; g < Groups; ++g) bits = greater(bits, bit_cast<u32>(row[g][0]) & 0x7fffffffu);
  return bits;
}

// Adding this leaves a small number, rounded to nearest even, in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <int Groups>
KITCHEN_DEVICE void store_codes(i8* tile, int slot, const Packed<Eight, Groups>& row, float factor) {
#pragma unroll
  for (int g = 0; g < Groups; ++g) {
    const auto code = [&](int i) KITCHEN_INLINE { return bit_cast<u32>(fma(row[g][i], factor, kRounder)); };
    Packed<u32, 2> words;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      words[i / 4] = pick_bytes<0, 1, 4, 5>(pick_bytes<0, 4, 0, 4>(code(i), code(i + 1)),
                                            pick_bytes<0, 4, 0, 4>(code(i + 2), code(i + 3)));
    }
    store(tile + patch_offset(slot, own_channel(g), 32 * Groups), words);
  }
}

// Quantizes a tile of rotated keys. `maxima` is 16 words of shared memory.
template <int D>
KITCHEN_DEVICE void store_keys(const Keys& keys, i64 tile, Row<D>& row, bool biased, u32* maxima) {
  const u32 of_four_rows = reduce_lanes<16>(largest_bits(row), Max());
  if (own_row() % 4 == 0 && thread_index() % 4 == 0)
    maxima[own_row() / 4 % 4 * 4 + own_row() / 16] = of_four_rows;
  block_barrier();
  const Chunk bits = load<Chunk>(maxima + own_row() / 4 % 4 * 4);
  const float largest = bit_cast<float>(greater(greater(bits[0], bits[1]), greater(bits[2], bits[3])));
  store_codes(keys.codes + tile * kTile * D, slot_of(own_row()), row, 127.0f * fast_rcp(largest));
  if (thread_index() < 64 && thread_index() % 16 == 0) {
    keys.scales[tile * kScalesPerTile + thread_index() / 16] = largest * (biased ? -1.0f / 127 : 1.0f / 127);
  }
}

// Transposes a tile of values through shared memory. code(group, i) gives each of the thread's bytes.
template <int D, class Code>
KITCHEN_DEVICE void store_values(const Keys& keys, i64 tile, u8* shared, Code code) {
  u8* const own = shared + patch_offset(slot_of(own_channel(0)), own_row(), kTile);
#pragma unroll
  for (int g = 0; g < D / 32; ++g) {
    u32 codes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = code(g, i);
#pragma unroll
    for (int i = 0; i < 8; ++i) own[patch_offset(slot_of(32 * g + i), 0, kTile)] = codes[i];
  }
  block_barrier();
  for (int at = 16 * thread_index(); at < kTile * D; at += 16 * kPrepareThreads) {
    store(keys.values + tile * kTile * D + at, load<Chunk>(shared + at));
  }
}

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

#define KITCHEN_FOR_EACH_DIM(define) define(64) define(96) define(128) define(256)

}  // namespace kitchen::attention
