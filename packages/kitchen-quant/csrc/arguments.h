// What the launchers hand to the kernels. flat.h and rows.h say how threads divide the work.
#pragma once

#include "kitchen/types.h"

namespace kitchen {

constexpr int kFlatThreads = 256;
constexpr int kFlatRun = 16;

struct FlatGrid {
  i64 elements;
  i64 runs;          // those that move as vectors: none if a tensor is misaligned
  i64 first_thread;  // of this launch
};

struct Fp8Args {
  FlatGrid grid;
  const void* x;
  const void* operand;  // the scale, or the random bytes
  void* out;
  Dtype dtype;  // of the side that is not FP8
};

// Element i of a flat tensor has the scale data[i / repeats % count].
struct FlatScales {
  const float* data;
  i64 repeats;
  i64 count;
};

struct Int8Args {
  FlatGrid grid;
  const void* x;
  void* out;
  Dtype dtype;  // of the side that is not INT8
  FlatScales scales;
  float* returned;  // quantizing only: the same scales, or NaN where x is not finite
  u32* largest;     // the bits of x's largest magnitude, if the scale is to be computed
  u64 seed;
  u32 group_size;  // of the rotation to undo
};

constexpr int kSegment = 256;
constexpr int kMostRowThreads = 512;
constexpr int kQuantizerRun = 16;
constexpr int kNormRun = 8;

struct RowGrid {
  u32 rows;
  u32 width;  // a multiple of the run: Python pads a ragged row with zeros
  u32 true_width;
  u32 teams_per_row;
  u32 rows_per_block;
  u32 steps;            // ceil(segments / teams_per_row)
  u32 team_reciprocal;  // ceil(2^16 / teams_per_row)
};

// Row r starts r / inner_rows * outer_bytes + r % inner_rows * inner_bytes into `data`, or, where inner_rows
// is 0, r * inner_bytes. Either way its address is a multiple of 16.
struct RowOperand {
  const u8* data;
  Dtype dtype;
  u32 inner_rows;
  i64 outer_bytes;
  i64 inner_bytes;
};

// The order of ACTIVATIONS in kitchen_core._ops.quant.activation.
enum class Activation : int { none, gelu_tanh, swiglu, situ, rms_norm, geglu, layer_norm };

struct QuantizeRowsArgs {
  RowGrid grid;
  Activation activation;
  u32 group_size;
  // A gated activation also takes `partner`. The first `lead_width` columns, which are whole segments, come
  // from `lead` as they are. The three have one dtype.
  RowOperand x, partner, lead;
  u32 lead_width;
  const u8* weight;
  Dtype weight_dtype;
  RowOperand modulation, shift;
  i8* codes;
  int tiled;  // as Matrix::tiled
  float* scales;
  u64 seed;
  float eps;
};

// out = norm(x) * (1 + factor) + addend or, with a gate, norm(x) * factor * gate + addend.
struct NormArgs {
  RowGrid grid;
  float eps;
  RowOperand x, factor, gate, addend;
  u8* out;
};

}  // namespace kitchen
