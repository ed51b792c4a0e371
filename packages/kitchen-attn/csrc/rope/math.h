// RoPE's arithmetic, on fp32 registers.
#pragma once

#include "kitchen/platform.h"

namespace kitchen::rope {

// (a, b) = f (a, b), where f is a 2 x 2 matrix stored by rows.
KITCHEN_DEVICE void rotate(float& a, float& b, const Packed<float, 4>& f) {
  const float first = fma(f[1], b, f[0] * a);
  b = fma(f[3], b, f[2] * a);
  a = first;
}

// 1 / rms. An infinite sum gives NaN, where the root alone would give a row of plausible zeros.
KITCHEN_DEVICE float inverse_rms(float sum_of_squares, float inverse_channels, float epsilon) {
  return fast_rsqrt(fma(sum_of_squares, inverse_channels, epsilon)) + (sum_of_squares - sum_of_squares);
}

}  // namespace kitchen::rope
