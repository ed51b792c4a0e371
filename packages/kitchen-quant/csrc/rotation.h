// The regular Hadamard rotation of a segment, in its team's registers.
//
// A column's base-4 digits 0 and 1 lie within a run, digit 2 across the team's four lanes, and digit 3 across
// a thread's stripes. Only digit 2 leaves the thread, and then just for the sum, so nothing is transposed and
// no LDS is used.
#pragma once

#include "kitchen/hadamard.h"
#include "rows.h"

namespace kitchen {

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

// The same where neighbouring lanes hold neighbouring runs.
KITCHEN_DEVICE void rotate_across_lanes(Packed<float, 16>& run, u32 group_size) {
  run = group_size == 4 ? rotated_run<4>(run) : rotated_run<16>(run);
  if (group_size >= 64) reflect_across_lanes<1>(run);
  if (group_size == 256) reflect_across_lanes<4>(run);
}

KITCHEN_DEVICE u32 rotated_column(u32 column, u32 group_size) {
  return column ^ ((group_size - 1) & ~(kQuantizerRun - 1u));
}

}  // namespace kitchen
