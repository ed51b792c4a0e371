// The regular Hadamard rotation of a segment, in its team's registers.
//
// Each base-4 digit of the column takes one stage: y[p] = (x[0] + x[1] + x[2] + x[3]) / 2 - x[3 - p].
// Digits 0 and 1 lie within a run, digit 2 across the team's four lanes, and digit 3 across a thread's
// stripes. Only digit 2 leaves the thread, and then just for the sum, so nothing is transposed and no LDS is
// used.
#pragma once

#include "rows.h"

namespace kitchen {

namespace detail {

// Leaves y[3 - p] where x[p] was.
KITCHEN_DEVICE void reflect(float& a, float& b, float& c, float& d) {
  const float sum = (a + b) + (c + d);
  a = fma(sum, 0.5f, -a);
  b = fma(sum, 0.5f, -b);
  c = fma(sum, 0.5f, -c);
  d = fma(sum, 0.5f, -d);
}

template <int GroupSize>
KITCHEN_DEVICE void rotate_runs(Share<kQuantizerRun>& share) {
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    auto x = share[stripe];
#pragma unroll
    for (int i = 0; i < 16; i += 4) reflect(x[i], x[i + 1], x[i + 2], x[i + 3]);
    if constexpr (GroupSize == 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) reflect(x[i], x[i + 4], x[i + 8], x[i + 12]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) share[stripe][i] = x[i ^ (GroupSize - 1)];
  }
}

}  // namespace detail

// Afterwards the run that was read from `column` belongs at rotated_column(column).
KITCHEN_DEVICE void rotate(Share<kQuantizerRun>& share, u32 group_size) {
  // Two tests that the compiler cannot join: across an if-else, RDNA's keeps both the old values and the new.
  if (uniform(opaque(group_size)) == 4) detail::rotate_runs<4>(share);
  if (group_size < 16) return;
  detail::rotate_runs<16>(share);
  if (group_size == 16) return;
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
#pragma unroll
    for (float& x : share[stripe].values) x = fma(reduce_lanes<4>(x, Sum{}), 0.5f, -x);
  }
  if (group_size == 64) return;
#pragma unroll
  for (int i = 0; i < kQuantizerRun; ++i) detail::reflect(share[0][i], share[1][i], share[2][i], share[3][i]);
}

KITCHEN_DEVICE u32 rotated_column(u32 column, u32 group_size) {
  return column ^ ((group_size - 1) & ~(kQuantizerRun - 1u));
}

}  // namespace kitchen
