// The stages of the regular Hadamard rotation, on runs of 16 columns.
//
// Each base-4 digit of the column takes one stage: y[p] = (x[0] + x[1] + x[2] + x[3]) / 2 - x[3 - p].
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// Leaves y[3 - p] where x[p] was.
KITCHEN_DEVICE void reflect(float& a, float& b, float& c, float& d) {
  const float sum = (a + b) + (c + d);
  a = fma(sum, 0.5f, -a);
  b = fma(sum, 0.5f, -b);
  c = fma(sum, 0.5f, -c);
  d = fma(sum, 0.5f, -d);
}

// The stages that lie within a run, with the results in their places.
template <int GroupSize>
KITCHEN_DEVICE Packed<float, 16> rotated_run(Packed<float, 16> x) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) reflect(x[i], x[i + 1], x[i + 2], x[i + 3]);
  if constexpr (GroupSize == 16) {
#pragma unroll
    for (int i = 0; i < 4; ++i) reflect(x[i], x[i + 4], x[i + 8], x[i + 12]);
  }
  Packed<float, 16> y;
#pragma unroll
  for (int i = 0; i < 16; ++i) y[i] = x[i ^ (GroupSize - 1)];
  return y;
}

// reflect() on the values of four lanes that are `Stride` apart.
template <int Stride>
KITCHEN_DEVICE void reflect_across_lanes(Packed<float, 16>& run) {
#pragma unroll
  for (float& x : run.values) {
    const float pair = x + shuffle_xor<Stride>(x);
    x = fma(pair + shuffle_xor<2 * Stride>(pair), 0.5f, -x);
  }
}

}  // namespace kitchen
