// Finds NaNs and infinities among 16-bit numbers, without widening them.
#pragma once

#include "kitchen/platform.h"

namespace kitchen::attention::exact {

// A NaN in fp16 and bf16 alike, twice.
constexpr u32 kNanPair = 0x7fff7fff;

template <int N>
KITCHEN_DEVICE bool all_finite(Dtype dtype, const Packed<u32, N>& pairs) {
  const u32 exponents = dtype == Dtype::f16 ? 0x7c007c00 : 0x7f807f80, ones = 0x80008000 - exponents;
  u32 carries = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) carries |= (pairs[i] & exponents) + ones;
  return !(carries & 0x80008000);
}

}  // namespace kitchen::attention::exact
