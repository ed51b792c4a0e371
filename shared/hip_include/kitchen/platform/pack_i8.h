// Four floats within +-127.5 as INT8 codes, rounded to nearest even; the first goes in the low byte.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

#ifdef KITCHEN_NVIDIA

// Hopper's assembler makes this two instructions.
KITCHEN_DEVICE u32 pack_i8(const Packed<float, 4>& x) {
  u32 word = 0;
#pragma unroll
  for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(x[i + 1])), "r"(__float2int_rn(x[i])));
  }
  return word;
}

#else

// After 1.5 * 2^23 is added, the low byte is the code.
KITCHEN_DEVICE u32 pack_i8(const Packed<float, 4>& x) {
  u32 bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = bit_cast<u32>(x[i] + 0x1.8p23f);
  return pick_bytes<0, 1, 4, 5>(pick_bytes<0, 4, 0, 4>(bits[0], bits[1]),
                                pick_bytes<0, 4, 0, 4>(bits[2], bits[3]));
}

#endif

}  // namespace kitchen
