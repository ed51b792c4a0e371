// The activations that fold into the quantizer, in fp32. A NaN or infinity never gives a finite result.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

constexpr float kLog2e = 1.4426950408889634f;

// x sigmoid(2u) is x / 2 (1 + tanh u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
KITCHEN_DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = -kLog2e * 1.5957691216057308f, kCubic = kLinear * 0.044715f;
  return x * fast_rcp(1.0f + fast_exp2(x * fma(x * x, kCubic, kLinear)));
}

// x Phi(x) * value. Phi's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 8e-8.
KITCHEN_DEVICE float geglu(float x, float value) {
  const float t = fast_rcp(fma(fabs(x), 0.2316419f, 1.0f));
  const float series =
      t * fma(t, fma(t, fma(t, fma(t, 0.53070271f, -0.72657601f), 0.71070687f), -0.14224837f), 0.12741480f);
  const float tail = series * fast_exp2(x * x * (-0.5f * kLog2e));
  return x * (x < 0.0f ? tail : 1.0f - tail) * value;
}

KITCHEN_DEVICE float swiglu(float gate, float value) {
  return gate * fast_rcp(1.0f + fast_exp2(gate * -kLog2e)) * value;
}

// tanh(x / Bound) = numerator / (1 + decay), where decay = exp(-2 |x| / Bound).
template <int Bound>
struct BoundedTanh {
  float decay, numerator;

  KITCHEN_DEVICE explicit BoundedTanh(float x) {
    constexpr float kRate = 2.0f / Bound;
    decay = fast_exp2(fabs(x) * (-kRate * kLog2e));
    // Near zero 1 - decay cancels, and its series takes over. Either is within 4e-6 of the truth.
    const float series = fma(fma(fabs(x), kRate * kRate * kRate / 6, -kRate * kRate / 2), fabs(x), kRate) * x;
    const float difference = bit_cast<float>(bit_cast<u32>(1.0f - decay) | (bit_cast<u32>(x) & 0x80000000u));
    numerator = fabs(x) < 1 / (32 * kRate) ? series : difference;
  }
};

// 25 tanh(value / 25) * 4 tanh(gate / 4) * sigmoid(gate), over one denominator.
KITCHEN_DEVICE float situ(float value, float gate) {
  const BoundedTanh<25> left(value);
  const BoundedTanh<4> right(gate);
  const float decay = right.decay * right.decay;  // exp(-|gate|)
  const float numerator = left.numerator * right.numerator * (gate < 0.0f ? decay : 1.0f);
  // tanh would hide an infinity, which times zero is NaN.
  float denominator = fma(decay, 0.01f, fma(value, 0.0f, fma(gate, 0.0f, 0.01f)));
  denominator = fma(denominator, left.decay, denominator);
  denominator = fma(denominator, right.decay, denominator);
  return numerator * fast_rcp(denominator);
}

}  // namespace kitchen
