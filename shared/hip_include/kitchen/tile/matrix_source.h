// A source, for tile/product.h, that reads a Matrix.
#pragma once

#include "kitchen/platform.h"
#include "kitchen/tile/matrix.h"

namespace kitchen {

// How bytes in memory become a chunk in shared memory: here, unchanged.
struct Verbatim {
  using Stored = Chunk;
  static KITCHEN_DEVICE Chunk convert(const Chunk& stored) { return stored; }
};

// Rows past the matrix's end repeat its last one. Where the depth is no whole number of steps, the *first*
// step is the short one, led by zeros. So the main loop has no test, and every tile shape adds the same
// products in the same order.
template <class Staging, class Format = Verbatim>
class MatrixSource {
  using Stored = typename Format::Stored;

 public:
  static constexpr unsigned kStepBytes = Staging::kChunksPerRow * sizeof(Stored);

  static KITCHEN_DEVICE int steps(unsigned depth_bytes) { return ceil_div(depth_bytes, kStepBytes); }

  KITCHEN_DEVICE MatrixSource(const Matrix& matrix, unsigned first_row, unsigned depth_bytes)
      : step_bytes_(matrix.byte_offset(kStepBytes)) {
    const unsigned lead = -depth_bytes % kStepBytes;
    const unsigned byte = Staging::chunk() * sizeof(Stored);
    in_first_step_ = byte >= lead;
    base_ = matrix.row(first_row) - matrix.byte_offset(lead);
    const int last = matrix.rows - 1 - first_row;
#pragma unroll
    for (int pass = 0; pass < Staging::kPasses; ++pass) {
      offsets_[pass] = lesser(Staging::row(pass), last) * matrix.row_bytes + u32(matrix.byte_offset(byte));
    }
  }

  KITCHEN_DEVICE void fetch_first() {
#pragma unroll
    for (int pass = 0; pass < Staging::kPasses; ++pass) stored_[pass] = {};
    if (in_first_step_) read();
  }

  KITCHEN_DEVICE void fetch() {
    base_ += step_bytes_;
    read();
  }

  KITCHEN_DEVICE Chunk chunk(int pass) const { return Format::convert(stored_[pass]); }

 protected:
  KITCHEN_DEVICE void skip(int steps) { base_ += steps * i64(step_bytes_); }

 private:
  KITCHEN_DEVICE void read() {
#pragma unroll
    for (int pass = 0; pass < Staging::kPasses; ++pass) {
      // A scalar base and a 32-bit offset: the load then needs no address arithmetic.
      offsets_[pass] = opaque(offsets_[pass]);
      stored_[pass] = load<Stored>(base_ + offsets_[pass]);
    }
  }

  const u8* base_;
  u32 step_bytes_;
  bool in_first_step_;
  u32 offsets_[Staging::kPasses];
  Stored stored_[Staging::kPasses];
};

}  // namespace kitchen
