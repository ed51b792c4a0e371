// The arguments of the kernel that norms and rotates whole tokens.
#pragma once

#include "kitchen/types.h"

namespace kitchen::rope {

// A thread takes up to kTokenRuns runs of kTokenRun channels.
constexpr int kTokenRun = 8, kTokenRuns = 4, kMostTokenThreads = 256;

// Strides are in elements, and keep rows aligned to 16 bytes.
struct TokenRows {
  void* data;
  i64 batch_stride, row_stride;
  Dtype dtype;
};

struct TokenArgs {
  TokenRows x, out;
  TokenRows cos, sin;  // With no sin, cos holds complex numbers. With neither, nothing is rotated.
  const void* weight;  // null: no norm
  Dtype weight_dtype;
  u32 rows, width, head_dim;
  u32 weight_width, table_width;  // a head or a part of one, or else the whole width
  int split_half;
  float epsilon;
};

}  // namespace kitchen::rope
