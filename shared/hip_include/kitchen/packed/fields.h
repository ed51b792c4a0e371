// Spreads the bit fields of sixteen codes into a byte each.
#pragma once

#include "kitchen/platform.h"

namespace kitchen::packed {

KITCHEN_DEVICE constexpr u32 in_each_byte(u32 byte) { return byte * 0x01010101u; }

template <class Change>
KITCHEN_DEVICE Chunk each_word(Chunk words, Change change) {
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = change(words[i], i);
  return words;
}

KITCHEN_DEVICE Chunk with_high_bits(const Chunk& low, const Chunk& high, int shift) {
  return each_word(low, [&](u32 word, int i) KITCHEN_INLINE { return word | high[i] << shift; });
}

// Sixteen fields of one bit, the first lowest.
KITCHEN_DEVICE Chunk spread_bits(u32 bits) {
  return each_word(
      {}, [&](u32, int i) KITCHEN_INLINE { return (bits >> 4 * i & 15) * 0x204081u & in_each_byte(1); });
}

// Of two bits.
KITCHEN_DEVICE Chunk spread_pairs(u32 bits) {
  return each_word({}, [&](u32, int i) KITCHEN_INLINE {
    const u32 byte = bits >> 8 * i & 0xff, twice = byte | byte << 12;
    return (twice | twice << 6) & in_each_byte(3);
  });
}

// Of four.
template <bool HighFirst = false>
KITCHEN_DEVICE Chunk spread_nibbles(const u8* address) {
  const auto words = load<Packed<u32, 2>>(address);
  return each_word({}, [&](u32, int i) KITCHEN_INLINE {
    const u32 even = words[i / 2] >> 4 * HighFirst & in_each_byte(15);
    const u32 odd = words[i / 2] >> 4 * !HighFirst & in_each_byte(15);
    return i % 2 ? pick_bytes<2, 6, 3, 7>(even, odd) : pick_bytes<0, 4, 1, 5>(even, odd);
  });
}

// Four two's-complement nibbles, one in each byte, as INT8.
KITCHEN_DEVICE u32 sign_extended(u32 nibbles) {
  return ((nibbles ^ in_each_byte(8)) + in_each_byte(120)) ^ in_each_byte(128);
}

}  // namespace kitchen::packed
