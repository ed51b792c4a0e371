// How the attention kernels see a caller's tensors.
#pragma once

#include "kitchen/types.h"

namespace kitchen::attention {

// A (batch, row, head, channel) view whose channels are contiguous, 16-byte aligned and a multiple of 8.
struct View {
  void* data;
  i64 batch_stride, row_stride, head_stride;
  Dtype dtype;
};

// Additive floats, or bools. Strides count elements; one that is broadcast is 0.
struct Mask {
  const void* data;
  i64 batch_stride, head_stride, row_stride;
  Dtype dtype;
  bool is_bool;
};

}  // namespace kitchen::attention
