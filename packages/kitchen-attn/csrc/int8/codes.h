// Rotates the rows of rows.h, and rounds them into tiles.
#pragma once

#include "int8/rows.h"

namespace kitchen::attention {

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

// The inverse of store_keys(), for one key of a head.
template <int D>
KITCHEN_DEVICE Row<D> load_key(const Keys& keys, i64 first_tile, u32 key) {
  const i64 tile = first_tile + key / kTile;
  const float scale = fabs(keys.scales[tile * kScalesPerTile + key / 4 % 4]);
  const i8* codes = keys.codes + tile * (kTile * D) + patch_offset(slot_of(key % kTile), own_channel(0), D);
  Row<D> row;
#pragma unroll
  for (int g = 0; g < D / 32; ++g) {
    const auto eight = load<Packed<i8, 8>>(codes + patch_offset(0, 32 * g, D));
#pragma unroll
    for (int i = 0; i < 8; ++i) row[g][i] = eight[i] * scale;
  }
  return row;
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

}  // namespace kitchen::attention
