// Writes the averages of 16 queries where a loop's `Work` wants them.
#pragma once

#include "half/softmax.h"

namespace kitchen::attention::exact {

// The wave has `steps` steps of 16 channels, from `first_step` on.
template <Element E, int Groups, int Steps, class Work>
KITCHEN_DEVICE void write_rows(const Softmax<E, Groups, Steps>& rows, const Work& work, int first_row,
                               int first_step, int steps) {
  const int channel = 16 * first_step + opaque(Mma::first_column());
  const int end = lesser(work.channels(), 16 * (first_step + steps));
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const auto [factor, lse] = rows.finish(r);
    const int row = first_row + opaque(Mma::row(r));
    u16* const to = work.output(row);
    if (!to) continue;
    if (channel == 0) work.store_lse(row, lse);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if (channel + 16 * step >= end) continue;
      Packed<float, kLaneColumns> run;
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) run[c] = rows.sums[step][r * kLaneColumns + c] * factor;
      store_floats(dtype_of(E), to + channel, 16 * step, run);
    }
  }
}

}  // namespace kitchen::attention::exact
