// RDNA2 has no matrix unit: signed INT8 products run on v_dot4.
//
// A lane holds all of its left row. Each half of the wave holds its eight right rows, 16 bytes to a lane,
// and a DPP row_share hands them round, so shared memory is read no more often than with WMMA.
#pragma once

#include "kitchen/mma/rdna.h"

namespace kitchen {

struct Mma : detail::WholeRowLayout {
  using Right = Chunk;

  static KITCHEN_DEVICE constexpr bool has(Element element) { return element == Element::i8; }
  static KITCHEN_DEVICE constexpr int right_row(int slot) { return slot; }

  template <class Tile>
  static KITCHEN_DEVICE Right load_right(const Tile& tile, int first, int step) {
    return load<Chunk>(tile.at(first, first_column() + lane_index() % 8, 2 * step + lane_index() / 8 % 2));
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply(Sums<E>& sums, const Left& left, const Right& right) {
    static_assert(has(E));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      static_for<16>([&](auto source) KITCHEN_INLINE {
        constexpr int kLane = decltype(source)::value;
        dot4_with_lane<kLane>(sums[kLane % 8], right[word], left.chunks[kLane / 8][word]);
      });
    }
  }

 private:
  // sum += (`shared` of lane Lane in this half) . own. The compiler would spend a move on each row_share.
  template <int Lane>
  static KITCHEN_DEVICE void dot4_with_lane(i32& sum, u32 shared, u32 own) {
    asm("v_dot4c_i32_i8_dpp %0, %1, %2 row_share:%3 row_mask:0xf bank_mask:0xf"
        : "+v"(sum)
        : "v"(shared), "v"(own), "n"(Lane));
  }
};

}  // namespace kitchen
