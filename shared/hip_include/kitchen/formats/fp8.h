// Conversions between fp32 and the OCP FP8 formats, four codes to a word with the first in the low byte.
//
// Every family gives the same codes: infinities and large values saturate, and every NaN becomes 0x7f.
// The arithmetic relies on fp32 subnormals, which no build flushes.
#pragma once

#include "kitchen/floats.h"

namespace kitchen {

template <Dtype Format>
struct Fp8 {
  static_assert(Format == Dtype::e4m3 || Format == Dtype::e5m2);
  static constexpr bool kE4m3 = Format == Dtype::e4m3;
  static constexpr int kMantissaBits = kE4m3 ? 3 : 2;
  static constexpr float kLargest = kE4m3 ? 448.0f : 57344.0f;
  static constexpr float kSmallestNormal = kE4m3 ? 0x1p-6f : 0x1p-14f;

  // Rounds to nearest even.
  static KITCHEN_DEVICE u32 encode(const Packed<float, 4>& x) {
    if constexpr (kPacksFp8) {
      return pick_bytes<0, 1, 4, 5>(pack_fp8_pair<Format>(x[0], x[1]), pack_fp8_pair<Format>(x[2], x[3]));
    } else {
      return top_bytes(nearest(x[0]), nearest(x[1]), nearest(x[2]), nearest(x[3]));
    }
  }

  // Rounds to fp16, adds (its byte of `random`) / 256 of a step to each magnitude, and truncates.
  static KITCHEN_DEVICE u32 encode_stochastically(const Packed<float, 4>& x, u32 random) {
    const auto halves = unpack_all<4>(Dtype::f16, pack_all(Dtype::f16, x));
    u32 codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 nudge = (random >> 8 * i & 0xff) << (15 - kMantissaBits);
      // Adding zero turns -0 into +0.
      codes[i] = finish(rebiased(fmin(fabs(halves[i]), kLargest)) + nudge, halves[i] + 0.0f);
    }
    return top_bytes(codes[0], codes[1], codes[2], codes[3]);
  }

  static KITCHEN_DEVICE Packed<float, 4> decode(u32 codes) {
    // In the high byte of a half, an e5m2 code is that fp16 number.
    Packed<u32, 2> pairs = {{pick_bytes<4, 0, 4, 1>(codes, 0), pick_bytes<4, 2, 4, 3>(codes, 0)}};
    if constexpr (kE4m3) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 magnitudes = pairs[i] >> 1 & 0x3f803f80u;
        // Only the NaN, all ones, carries into the exponent's top bit.
        const u32 top_bits = (pairs[i] & 0x80008000u) | ((magnitudes + 0x00800080u) & 0x40004000u);
        constexpr u32 k256 = 0x5c005c00u;
        pairs[i] = multiply_f16x2(magnitudes | top_bits, k256);
      }
    }
    return unpack_all<4>(Dtype::f16, pairs);
  }

 private:
  // fp32 bits whose exponent field, subnormals included, is this format's.
  static KITCHEN_DEVICE u32 rebiased(float magnitude) {
    return bit_cast<u32>(magnitude * (0x1p-126f / kSmallestNormal));
  }

  // The code in the top byte, from rebiased bits and the value that gives the sign.
  static KITCHEN_DEVICE u32 finish(u32 bits, float x) {
    return x != x ? 0x7f000000u : bits << (kMantissaBits + 1) | (bit_cast<u32>(x) & 0x80000000u);
  }

  static KITCHEN_DEVICE u32 nearest(float x) {
    const float magnitude = fmin(fabs(x), kLargest);
    const auto binade = bit_cast<float>(
        greater(bit_cast<u32>(magnitude) & 0x7f800000u, bit_cast<u32>(float{kSmallestNormal})));
    // The last place of binade * kLift is one FP8 step, so the sum rounds as FP8 does.
    constexpr float kLift = 1 << (23 - kMantissaBits);
    return finish(rebiased(fma(binade, -kLift, fma(binade, kLift, magnitude))), x);
  }

  static KITCHEN_DEVICE u32 top_bytes(u32 a, u32 b, u32 c, u32 d) {
    return pick_bytes<0, 1, 4, 5>(pick_bytes<3, 7, 3, 7>(a, b), pick_bytes<3, 7, 3, 7>(c, d));
  }
};

}  // namespace kitchen
