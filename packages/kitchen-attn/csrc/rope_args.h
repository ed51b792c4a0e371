// The arguments of the RoPE kernels.
#pragma once

#include "kitchen/types.h"

namespace kitchen::rope {

constexpr int kThreads = 128;
// Of each operand, for one thread.
constexpr int kHeadsEach = 2;
// Channels in each half of a slot of the wide kernels.
constexpr int kWideRun = 8;

// A row's place is a position, on three axes, and a head. The heads of one position share their matrices.
// Strides are in elements.
struct Strides {
  i64 position[3];
  i64 head;
};

struct Operand {
  const void* x;
  void* out;
  const void* scale;  // null: no norm
  Strides x_strides, out_strides;
  Dtype scale_dtype;
  u32 heads;
};

struct Arguments {
  Operand operands[2];
  const void* freqs;
  Strides freqs_strides;
  Dtype dtype, freqs_dtype;
  u32 extents[3];  // of the positions
  u32 groups;      // teams of lanes for each position; team g takes heads g, g + groups, ...
  u32 lanes_log2;  // the size of a team
  int channels, pairs;
  int split_half;
  float epsilon;
};

}  // namespace kitchen::rope
