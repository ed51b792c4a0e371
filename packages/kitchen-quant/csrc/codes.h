// INT8 codes and rounding noise: kitchen_core/_ops/common/codes.py, operation for operation.
#pragma once

#include "kitchen/formats/int8.h"

namespace kitchen {

KITCHEN_DEVICE float clamp_code(float steps) { return fmin(fmax(steps, -127.0f), 127.0f); }

KITCHEN_DEVICE float unpack_code(u32 word, int byte) { return float(i8(word >> 8 * byte)); }

// A hash of (seed, row, column), so that no code depends on which thread rounds it.
class Noise {
 public:
  KITCHEN_DEVICE Noise(u64 seed, u32 row) : key_(mix(mix(mix(u32(seed >> 32)) + u32(seed)) + row)) {}

  // Uniform in (0, 1).
  KITCHEN_DEVICE float operator()(u32 column) const {
    return fma(float(mix(key_ + column * 0x61c88647u) >> 16), 0x1p-16f, 0x1p-17f);
  }

 private:
  static KITCHEN_DEVICE u32 mix(u32 word) {
    word = (word ^ word >> 16) * 0x21f0aaadu;
    word = (word ^ word >> 15) * 0x735a2d97u;
    return word ^ word >> 15;
  }

  u32 key_;
};

}  // namespace kitchen
