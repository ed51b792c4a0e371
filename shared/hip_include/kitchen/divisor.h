// Division by a number that the launcher knows. Shared with launchers.
#pragma once

#include "kitchen/types.h"

namespace kitchen {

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

}  // namespace kitchen
