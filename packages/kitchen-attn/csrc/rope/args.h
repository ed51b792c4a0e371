// The arguments of the RoPE kernels.
#pragma once

#include "kitchen/divisor.h"

namespace kitchen::rope {

constexpr int kThreads = 64;
// Of each operand, for one thread.
constexpr int kHeadsEach = 2;
// Channels in each half of a slot of the wide kernels.
constexpr int kWideRun = 8;

// A team of lanes has three indices, the fastest first. If the matrices repeat along an axis, that is the
// first, and team g takes heads g, g + groups, ... of it.
struct Rows {
  u8* data;
  i64 index_bytes[3];
  i64 next_head_bytes;  // from one of a team's heads to the next
};

struct Operand {
  Rows x, out;
  const void* scale;  // null: no norm
  Dtype scale_dtype;
  int heads;  // the extent of the first index
};

struct Arguments {
  Operand operands[2];
  Rows freqs;
  Dtype dtype, freqs_dtype;
  Divisor groups, middle;  // the extents of the first two indices
  u32 teams;
  u32 lanes_log2;  // the size of a team
  int channels, pairs;
  int split_half;
  float epsilon;
};

}  // namespace kitchen::rope
