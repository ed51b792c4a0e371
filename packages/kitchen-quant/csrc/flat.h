// Elementwise work on contiguous tensors.
//
// The first threads take a run of 16 elements each, in 16-byte accesses. The rest take one element each:
// the tail, or all of a misaligned tensor. One body serves both, on quads, so that their results are the
// same.
#pragma once

#include "arguments.h"
#include "kitchen/floats.h"

namespace kitchen {

using Quad = Packed<float, 4>;

struct FlatRun {
  static constexpr int kQuads = kFlatRun / 4;
  using Floats = Packed<Quad, kQuads>;
  using Bytes = Packed<u32, kQuads>;
  i64 first;

  KITCHEN_DEVICE Floats read(Dtype dtype, const void* base) const {
    return bit_cast<Floats>(load_floats<kFlatRun>(dtype, base, first));
  }
  KITCHEN_DEVICE Bytes read_bytes(const void* base) const {
    return load<Bytes>(static_cast<const u8*>(base) + first);
  }
  KITCHEN_DEVICE void write(Dtype dtype, void* base, const Floats& values) const {
    store_floats(dtype, base, first, bit_cast<Packed<float, kFlatRun>>(values));
  }
  KITCHEN_DEVICE void write_bytes(void* base, const Bytes& bytes) const {
    store(static_cast<u8*>(base) + first, bytes);
  }
};

// One element, in a quad that is otherwise zero.
struct FlatElement {
  static constexpr int kQuads = 1;
  using Floats = Packed<Quad, 1>;
  using Bytes = Packed<u32, 1>;
  i64 first;

  KITCHEN_DEVICE Floats read(Dtype dtype, const void* base) const {
    return {{{{load_float(dtype, base, first)}}}};
  }
  KITCHEN_DEVICE Bytes read_bytes(const void* base) const { return {{static_cast<const u8*>(base)[first]}}; }
  KITCHEN_DEVICE void write(Dtype dtype, void* base, const Floats& values) const {
    store_float(dtype, base, first, values[0][0]);
  }
  KITCHEN_DEVICE void write_bytes(void* base, const Bytes& bytes) const {
    static_cast<u8*>(base)[first] = u8(bytes[0]);
  }
};

// Calls body(FlatRun), body(FlatElement) or neither.
template <class Body>
KITCHEN_DEVICE void with_flat_share(const FlatGrid& grid, Body body) {
  const i64 thread = grid.first_thread + (u32(block_x()) * kFlatThreads + thread_index());
  if (thread < grid.runs) {
    body(FlatRun{thread * kFlatRun});
  } else if (const i64 element = thread + grid.runs * (kFlatRun - 1); element < grid.elements) {
    body(FlatElement{element});
  }
}

}  // namespace kitchen
