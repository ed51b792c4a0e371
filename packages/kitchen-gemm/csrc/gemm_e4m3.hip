// GEMM on FP8 (e4m3fn) operands. Without an FP8 instruction, each tile is widened to fp16 once, on its way
// into shared memory. Widening is exact.
// Needs: f16
#include "gemm_kernel.h"

namespace kitchen {

struct WidenE4m3 {
  using Stored = Packed<u32, 2>;

  // The elements come out in another order, but in the same one for both operands.
  static KITCHEN_DEVICE Chunk convert(const Stored& codes) {
    return {{odd_bytes(codes[0] << 8), odd_bytes(codes[0]), odd_bytes(codes[1] << 8), odd_bytes(codes[1])}};
  }

 private:
  static KITCHEN_DEVICE u32 odd_bytes(u32 codes) {
    // One bit lower, exponent and mantissa make an fp16 of 1/256 the value, subnormals included.
    const u32 magnitude = codes >> 1 & 0x3f803f80u;
    // Only the NaN code carries into the exponent's top bit, which makes it an fp16 NaN.
    const u32 nan = (magnitude + 0x00800080u) & 0x40004000u;
    constexpr u32 kTwice256 = 0x5c005c00u;
    return multiply_f16x2((codes & 0x80008000u) | magnitude | nan, kTwice256);
  }
};

template <bool Native>
struct Fp8Path : Verbatim {
  static constexpr Element kElement = Element::e4m3;
};

template <>
struct Fp8Path<false> : WidenE4m3 {
  static constexpr Element kElement = Element::f16;
};

using Fp8 = Fp8Path<multiplies(Element::e4m3)>;

}  // namespace kitchen

KITCHEN_GEMM_KERNELS(gemm_e4m3, kitchen::Fp8::kElement, kitchen::Fp8)
