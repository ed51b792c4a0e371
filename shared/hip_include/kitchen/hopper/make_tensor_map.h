// Host side of hopper/tensor_map.h.
#pragma once

#include <initializer_list>

#include "kitchen/hopper/tensor_map.h"
#include "kitchen/host/driver.h"

namespace kitchen::hopper {

struct Axis {
  i64 extent;
  i64 stride_bytes;  // a multiple of 16
  int box;           // how many one copy takes, at most 256 / step
  int step = 1;      // a copy takes every step-th, up to 8
};

// A tensor of rows of `row_bytes` bytes, with up to four more axes, innermost first. A copy takes `box_bytes`
// (32, 64 or 128) of each row in its box, and lays them out as a SharedTile. What lies outside reads as zero.
inline TensorMap make_tensor_map(const Driver& driver, const void* data, i64 row_bytes, int box_bytes,
                                 std::initializer_list<Axis> axes) {
  static int (*encode)(TensorMap* map, int dtype, u32 rank, const void* data, const u64* extents,
                       const u64* strides, const u32* box, const u32* steps, int interleave, int swizzle,
                       int l2_promotion, int fill) = nullptr;
  if (!encode) driver.library().resolve(encode, "cuTensorMapEncodeTiled");

  u64 extents[5] = {u64(row_bytes)}, strides[4] = {};
  u32 box[5] = {u32(box_bytes)}, steps[5] = {1, 1, 1, 1, 1}, rank = 1;
  for (const Axis& axis : axes) {
    extents[rank] = axis.extent;
    strides[rank - 1] = axis.stride_bytes;
    steps[rank] = axis.step;
    box[rank++] = axis.box * axis.step;
  }
  constexpr int kBytes = 0, kNoInterleave = 0, kPromoteTo256Bytes = 3, kFillWithZeros = 0;
  const int swizzle = box_bytes == 128 ? 3 : box_bytes / 32;
  TensorMap map;
  driver.check(encode(&map, kBytes, rank, data, extents, strides, box, steps, kNoInterleave, swizzle,
                      kPromoteTo256Bytes, kFillWithZeros),
               "describing a tensor");
  return map;
}

}  // namespace kitchen::hopper
