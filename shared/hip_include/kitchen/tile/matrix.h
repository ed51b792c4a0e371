// How an operand of a matrix product lies in memory. Shared with launchers.
#pragma once

#include "kitchen/types.h"

namespace kitchen {

// Byte b of row r is at data + r / 256 * group_bytes + r % 256 * row_bytes + b / 64 * panel_bytes + b % 64.
// Every term but the last is a multiple of 16, and 256 rows span less than 4 GiB.
struct Matrix {
  const u8* data;
  i64 group_bytes;
  u32 row_bytes;
  u32 panel_bytes;
  int rows;

  static KITCHEN_SHARED_CODE Matrix row_major(const u8* data, int rows, i64 row_bytes) {
    return {data, 256 * row_bytes, u32(row_bytes), 64, rows};
  }

  // Contiguous tiles of 256 rows and 64 bytes. The last ones may have fewer rows: see around().
  static KITCHEN_SHARED_CODE Matrix tiled(const u8* data, int rows, i64 depth_bytes) {
    return {data, 256 * depth_bytes, 64, 256 * 64, rows};
  }

  // The matrix as it lies in the group of 256 rows that holds row r.
  KITCHEN_SHARED_CODE Matrix around(unsigned r) const {
    return {data, group_bytes, row_bytes, lesser(panel_bytes, 64 * lesser(rows - r / 256 * 256, 256u)), rows};
  }

  KITCHEN_SHARED_CODE const u8* row(unsigned r) const {
    return data + r / 256 * group_bytes + r % 256 * row_bytes;
  }
  KITCHEN_SHARED_CODE i64 byte_offset(unsigned byte) const {
    return i64(byte / 64) * panel_bytes + byte % 64;
  }
};

}  // namespace kitchen
