// Looks four bytes up at once, in a table that is held in registers.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// Result byte i is the byte, of the eight in (high, low), that byte i of `indices` names.
KITCHEN_DEVICE u32 look_up(u32 low, u32 high, u32 indices) {
#ifdef KITCHEN_NVIDIA
  return __byte_perm(low, high, pick_bytes<0, 2, 0, 2>(indices | indices >> 4, 0));
#else
  return __builtin_amdgcn_perm(high, low, indices);
#endif
}

// The same in a table of sixteen.
KITCHEN_DEVICE u32 look_up(const Chunk& table, u32 indices) {
  const u32 within = indices & 0x07070707u;
  return look_up(look_up(table[0], table[1], within), look_up(table[2], table[3], within),
                 (indices >> 1 & 0x04040404u) | 0x03020100u);
}

}  // namespace kitchen
