// What the launchers hand to the kernels of the low-bit formats.
#pragma once

#include "arguments.h"
#include "kitchen/packed/matrix.h"

namespace kitchen {

// How many runs a thread expands, with their loads in flight together.
constexpr int kFloatRuns = 2, kIntegerRuns = 8;

// The matrix has fewer than 2^31 runs.
struct ExpandArgs {
  u32 runs;
  PackedMatrix matrix;
  Divisor row_runs;
  void* out;
  Dtype dtype;
  // For a format of integers: out = Rot(codes) * row_scales. Without these, out holds the codes.
  const float* row_scales;
  u32 group_size;
};

struct RecodeArgs : QuantizeRowsArgs {
  PackedMatrix matrix;
};

// A thread takes a run of x, or of the padding around it, which the scales have.
struct BlockArgs {
  FlatGrid grid;
  const void* x;
  Dtype dtype;
  u32 rows, runs;
  Divisor padded_runs;
  u32 padded_rows;
  const void* operand;  // NVFP4's tensor scale, or SVDQuant's divisors
  Dtype operand_dtype;
  u8* codes;
  void* scales;
  int variant;  // NVFP4: the high nibble is first. SVDQuant: the codes are unsigned.
};

constexpr int kLevelRows = 4;  // of a block: a wave takes one

struct LevelArgs {
  const void* x;
  Dtype dtype;
  u32 rows, runs;
  u32 group_size, group_runs;  // of the rotation, and of a scale: powers of two, within 256 columns
  int bits;
  const float* codebook;
  int narrow_steps, searches;  // the steps are e4m3; their neighbours are tried
  u64 seed;
  float* spans;  // one for each run, between the passes
  u8* codes;
  void* steps;
  float* row_scales;
};

}  // namespace kitchen
