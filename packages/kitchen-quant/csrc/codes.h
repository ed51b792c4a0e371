// INT8 codes and rounding noise: kitchen_core/_ops/common/codes.py, operation for operation.
#pragma once

#include "kitchen/formats/int8.h"

namespace kitchen {

KITCHEN_DEVICE float clamp_code(float steps, float largest = 127.0f) {
  return fmin(fmax(steps, -largest), largest);
}

KITCHEN_DEVICE float nibble_scale(float magnitude, float largest_code) {
  return is_finite(magnitude) ? fmax(magnitude, 1e-10f) / largest_code : kNan;
}

// The low four bits of sixteen bytes, the first lowest.
KITCHEN_DEVICE Packed<u32, 2> pack_nibbles(const Chunk& bytes) {
  Packed<u32, 2> words;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 even = pick_bytes<0, 2, 4, 6>(bytes[2 * i], bytes[2 * i + 1]);
    const u32 odd = pick_bytes<1, 3, 5, 7>(bytes[2 * i], bytes[2 * i + 1]);
    words[i] = (even & 0x0f0f0f0fu) | (odd << 4 & 0xf0f0f0f0u);
  }
  return words;
}

KITCHEN_DEVICE Chunk pack_run(const Packed<float, 16>& codes) {
  const auto quads = bit_cast<Packed<Packed<float, 4>, 4>>(codes);
  return {{pack_i8(quads[0]), pack_i8(quads[1]), pack_i8(quads[2]), pack_i8(quads[3])}};
}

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
