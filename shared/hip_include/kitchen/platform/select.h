// Chooses between two floats by one bit of a word.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// `bit` is a constant.
KITCHEN_DEVICE float kept_if_bit(float value, float otherwise, u32 bits, int bit) {
#ifdef KITCHEN_NVIDIA
  return bits >> bit & 1 ? value : otherwise;
#else
  // Two instructions, where a comparison makes three.
  const u32 all = opaque(i32(bits << (31 - bit)) >> 31);
  return bit_cast<float>((bit_cast<u32>(value) & all) | (bit_cast<u32>(otherwise) & ~all));
#endif
}

}  // namespace kitchen
