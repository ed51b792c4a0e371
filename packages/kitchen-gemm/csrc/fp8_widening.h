// FP8 codes as fp16, which holds both formats exactly. These are formats for MatrixSource.
//
// Of each four codes the even ones come out first. Both operands share that order, so the sum is the same.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

template <Dtype Format>
struct Widened {
  using Stored = Packed<u32, 2>;

  static KITCHEN_DEVICE Chunk convert(const Stored& codes) {
    return {{odd_bytes(codes[0] << 8), odd_bytes(codes[0]), odd_bytes(codes[1] << 8), odd_bytes(codes[1])}};
  }

 private:
  static KITCHEN_DEVICE u32 odd_bytes(u32 codes) {
    if (Format == Dtype::e5m2) return codes & 0xff00ff00u;
    // One bit lower, exponent and mantissa make an fp16 of 1/256 the value, subnormals included.
    const u32 magnitude = codes >> 1 & 0x3f803f80u;
    // Only the NaN code carries into the exponent's top bit, which makes it an fp16 NaN.
    const u32 nan = (magnitude + 0x00800080u) & 0x40004000u;
    constexpr u32 kTwice256 = 0x5c005c00u;
    return multiply_f16x2((codes & 0x80008000u) | magnitude | nan, kTwice256);
  }
};

}  // namespace kitchen
