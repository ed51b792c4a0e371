// The 2 x 2 filters that take the place of a 3 x 3 one after nearest-neighbour doubling. Along each axis,
// taps (a, b, c) become (a, b + c) for the even outputs and (a + b, c) for the odd ones.
#pragma once

#include "common/filters.h"
#include "kitchen/floats.h"

namespace kitchen::vae {

// Tap (r, s) of phase 2 * (row % 2) + column % 2, of the 3 x 3 filter that starts at element `first`.
KITCHEN_DEVICE float folded_tap(const Filters& weight, i64 first, int phase, int r, int s) {
  const int odd_row = phase / 2, odd_column = phase % 2;
  const auto fold = [](int odd, int tap, auto value) KITCHEN_INLINE {
    const float outer = value(2 * tap), middle = value(1);
    return odd == tap ? outer : outer + middle;
  };
  return fold(odd_column, s, [&](int column) KITCHEN_INLINE {
    return fold(odd_row, r, [&](int row) KITCHEN_INLINE {
      return load_float(weight.dtype, weight.data,
                        first + row * weight.row_step + column * weight.column_step);
    });
  });
}

}  // namespace kitchen::vae
