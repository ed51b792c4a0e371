// A weight in one of the low-bit formats: `Packed` of kitchen_core/_ops/quant/packing.py. Shared with
// launchers.
#pragma once

#include "kitchen/divisor.h"

namespace kitchen {

// In the order of PACKINGS. From `int4` on, they decode to INT8 codes.
enum class Packing : int {
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  nvfp4,
  nvfp4_low_first,
  mxfp8,
  awq,
  svdquant,
  svdquant_unsigned,
  int4,
  w3a8,
  w4a8,
  w5a8,
  w6a8
};

KITCHEN_SHARED_CODE bool is_integer(Packing packing) { return packing >= Packing::int4; }

// A row is decoded in runs of this many columns, each with one scale.
constexpr int kPackedRun = 16;

// Every pointer is a multiple of 16, or for the scales that are not swizzled, of an element's size.
struct PackedMatrix {
  const u8* data;
  const u8* scales;
  const void* extra;  // NVFP4's tensor scale or a codebook, in fp32; or AWQ's zeros, laid out like its scales
  const void* columns;  // a factor for each column, or for SVDQuant a divisor; or null
  u32 row_bytes;
  u32 scale_pitch;  // in elements
  u32 rows, runs;
  Divisor group_runs;  // how many share a scale
  Packing packing;
  Dtype scale_dtype, columns_dtype;
};

// Where the scale of (row, block) lies among swizzled ones, of which a row has `pitch`.
KITCHEN_SHARED_CODE u64 swizzled(u32 row, u32 block, u32 pitch) {
  return u64(row / 128) * (128 * pitch) + (block / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4);
}

}  // namespace kitchen
