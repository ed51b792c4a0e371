// A tensor with channels last, as launchers describe it to kernels.
#pragma once

#include "kitchen/types.h"

namespace kitchen::vae {

// The channels of a pixel are contiguous. If their number is a multiple of 8, they are aligned to 16 bytes.
struct Volume {
  u8* data;
  i64 batch_bytes, frame_bytes, row_bytes, pixel_bytes;

  KITCHEN_SHARED_CODE u8* at(int item, int frame, int row, int column) const {
    return data + (item * batch_bytes + frame * frame_bytes + row * row_bytes + column * pixel_bytes);
  }
};

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  u32 value, multiplier, shift;

  static constexpr Divisor of(i64 value) {
    u32 shift = 0;
    while (1LL << shift < value) ++shift;
    return {u32(value), u32(ceil_div(1LL << (31 + shift), value)), shift};
  }

  // Returns the remainder, and leaves the quotient in `number`.
  KITCHEN_SHARED_CODE int take(u32& number) const {
    const u32 quotient = u32(u64(2 * number) * multiplier >> 32) >> shift;
    const u32 remainder = number - quotient * value;
    number = quotient;
    return int(remainder);
  }
};

}  // namespace kitchen::vae
