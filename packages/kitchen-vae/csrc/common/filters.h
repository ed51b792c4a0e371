// A convolution's weight as the caller holds it: (K, C, T, R, S), with any strides.
#pragma once

#include "kitchen/types.h"

namespace kitchen::vae {

struct Filters {
  const u8* data;
  Dtype dtype;
  i64 filter_step, channel_step, frame_step, row_step, column_step;  // in elements
};

}  // namespace kitchen::vae
