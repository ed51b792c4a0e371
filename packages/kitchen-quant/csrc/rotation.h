// The regular Hadamard rotation of a segment, in its team's registers.
//
// Each base-4 digit of the column takes one stage: y[p] = (x[0] + x[1] + x[2] + x[3]) / 2 - x[3 - p].
// Digits 0 and 1 lie within a run, digit 2 across the team's four lanes, and digit 3 across a thread's
// stripes. Only digit 2 leaves the thread, and then just for the sum, so nothing is transposed and no LDS is
// used.
#pragma once

#include "rows.h"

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

// Afterwards the run that was read from `column` belongs at rotated_column(column).
KITCHEN_DEVICE void rotate(Share<kQuantizerRun>& share, u32 group_size) {
  // Two tests that the compiler cannot join: across an if-else, RDNA's keeps the old values beside the new.
  if (uniform(opaque(group_size)) == 4) {
#pragma unroll
    for (auto& run : share.values) run = rotated_run<4>(run);
  }
  if (group_size < 16) return;
#pragma unroll
  for (auto& run : share.values) run = rotated_run<16>(run);
  if (group_size == 16) return;
#pragma unroll
  for (auto& run : share.values) reflect_across_lanes<1>(run);
  if (group_size == 64) return;
#pragma unroll
  for (int i = 0; i < kQuantizerRun; ++i) reflect(share[0][i], share[1][i], share[2][i], share[3][i]);
}

KITCHEN_DEVICE u32 rotated_column(u32 column, u32 group_size) {
  return column ^ ((group_size - 1) & ~(kQuantizerRun - 1u));
}

}  // namespace kitchen
