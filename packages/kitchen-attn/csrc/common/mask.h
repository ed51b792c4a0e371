// Reads a mask as biases in log2 units.
#pragma once

#include "common/views.h"
#include "kitchen/floats.h"

namespace kitchen::attention {

constexpr float kLowest = -0x1.fffffep127f;
constexpr float kLog2E = 1.44269504088896f;

using Four = Packed<float, 4>;

// Calls body(dtype) with a constant, so that it is compiled once for each. The tests look unrelated to the
// compiler: as an if-else chain, every body's inputs would stay in registers through those before it.
template <class Body>
KITCHEN_DEVICE void with_dtype(Dtype dtype, Body body) {
  if (uniform(opaque(int(dtype))) == int(Dtype::bf16)) body(Dtype::bf16);
  if (uniform(opaque(int(dtype))) == int(Dtype::f16)) body(Dtype::f16);
  if (uniform(opaque(int(dtype))) == int(Dtype::f32)) body(Dtype::f32);
}

// A finite entry stays finite, however low, and a NaN stays one.
KITCHEN_DEVICE float to_log2(float natural) {
  const float bias = natural * kLog2E;
  return bias == -kInfinity && natural != -kInfinity ? kLowest : bias;
}

KITCHEN_DEVICE float load_bias(const Mask& mask, i64 index) {
  if (mask.is_bool) return static_cast<const u8*>(mask.data)[index] ? 0 : -kInfinity;
  return to_log2(load_float(mask.dtype, mask.data, index));
}

// Calls body(read), where read(row, key) gives four biases of the row at that address. The branch on the type
// is outside, so that the body's loads overlap.
template <class Body>
KITCHEN_DEVICE void with_mask_reader(const Mask& mask, Body body) {
  if (mask.is_bool) {
    body([](const u8* row, u32 key) KITCHEN_INLINE {
      const u32 bytes = load<u32>(row + key);
      Four bias;
#pragma unroll
      for (int i = 0; i < 4; ++i) bias[i] = bytes & 0xffu << 8 * i ? 0 : -kInfinity;
      return bias;
    });
  }
  with_dtype(mask.is_bool ? Dtype(-1) : mask.dtype, [&](Dtype dtype) KITCHEN_INLINE {
    body([dtype](const u8* row, u32 key) KITCHEN_INLINE {
      Four bias = load_floats<4>(dtype, row, key);
#pragma unroll
      for (int i = 0; i < 4; ++i) bias[i] = to_log2(bias[i]);
      return bias;
    });
  });
}

}  // namespace kitchen::attention
