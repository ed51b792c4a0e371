// Rows of an operand in shared memory.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// Each row's 16-byte chunks are swizzled, so that the same chunk of eight neighbouring rows covers all 32
// banks. Nothing is padded. With rows of 64 or 128 bytes it is also the layout that Hopper's wgmma reads.
template <int Rows, int RowBytes>
struct SharedTile {
  static_assert(Rows % 8 == 0 && RowBytes % 32 == 0);
  static constexpr int kRows = Rows;
  static constexpr int kChunksPerRow = RowBytes / 16;

  Chunk chunks[Rows * kChunksPerRow];

  // Row `first + row`, where `first` is a multiple of 8. Given apart, a constant `first` becomes the
  // instruction's offset field; in one sum, the compiler would fold it into the swizzle.
  KITCHEN_DEVICE Chunk* at(int first, int row, int chunk) {
    return chunks + first * kChunksPerRow + offset(row, chunk);
  }
  KITCHEN_DEVICE const Chunk* at(int first, int row, int chunk) const {
    return chunks + first * kChunksPerRow + offset(row, chunk);
  }

 private:
  static KITCHEN_DEVICE int offset(int row, int chunk) {
    constexpr unsigned kSpan = lesser(kChunksPerRow & -kChunksPerRow, 8);
    return row * kChunksPerRow + (chunk ^ (unsigned(row) / (8 / kSpan) % kSpan));
  }
};

}  // namespace kitchen
