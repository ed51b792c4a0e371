// Reads a mask as biases in log2 units.
#pragma once

#include "attention_args.h"
#include "kitchen/floats.h"

namespace kitchen::attention {

constexpr float kLowest = -0x1.fffffep127f;
constexpr float kLog2E = 1.44269504088896f;

using Four = Packed<float, 4>;

// A finite entry stays finite, however low, and a NaN stays one.
KITCHEN_DEVICE float to_log2(float natural) {
  const float bias = natural * kLog2E;
  return bias == -kInfinity && natural != -kInfinity ? kLowest : bias;
}

KITCHEN_DEVICE float load_bias(const Mask& mask, i64 index) {
  if (mask.is_bool) return static_cast<const u8*>(mask.data)[index] ? 0 : -kInfinity;
  return to_log2(load_float(mask.dtype, mask.data, index));
}

KITCHEN_DEVICE Four load_biases(const Mask& mask, i64 index) {
  Four bias;
  if (mask.is_bool) {
    const u32 bytes = load<u32>(static_cast<const u8*>(mask.data) + index);
#pragma unroll
    for (int i = 0; i < 4; ++i) bias[i] = bytes >> 8 * i & 0xff ? 0 : -kInfinity;
  } else {
    bias = load_floats<4>(mask.dtype, mask.data, index);
#pragma unroll
    for (int i = 0; i < 4; ++i) bias[i] = to_log2(bias[i]);
  }
  return bias;
}

}  // namespace kitchen::attention
