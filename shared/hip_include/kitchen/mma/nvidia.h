// NVIDIA mma.sync, from SM 8.0 on. A 16 x 16 product is two instructions of eight columns each.
//
// Lane l holds rows l / 4 and l / 4 + 8 of the sums. FP8 is left to be widened, as on RDNA3: NVIDIA's FP8
// instructions do not accumulate in full fp32.
#pragma once

#include "kitchen/mma/elements.h"

namespace kitchen {

struct Mma {
  using Left = Chunk;
  using Right = Chunk;
  static constexpr bool kHasMatrixUnit = true;
  static constexpr int kLaneRows = 2;
  static constexpr int kLaneColumns = 4;

  static KITCHEN_DEVICE int row(int r) { return lane_index() / 4 + 8 * r; }
  static KITCHEN_DEVICE int first_column() { return lane_index() % 4 * 4; }

  // Each instruction gives a lane two neighbouring columns. This order makes the two pairs a run.
  static KITCHEN_DEVICE constexpr int right_row(int slot) {
    return (slot & 6) << 1 | (slot & 8) >> 2 | (slot & 1);
  }

  template <class Tile>
  static KITCHEN_DEVICE Left load_left(const Tile& tile, int first, int step) {
    return load_matrices(tile.at(first, lane_index() % 16, 2 * step + lane_index() / 16));
  }

  template <class Tile>
  static KITCHEN_DEVICE Right load_right(const Tile& tile, int first, int step) {
    const int lane = lane_index();
    return load_matrices(tile.at(first, lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply(Sums<E>& sums, const Left& left, const Right& right) {
    static_assert(E == Element::i8 || E == Element::u8 || E == Element::f16 || E == Element::bf16);
#define KITCHEN_MMA(shape, types, sum)                                                                     \
  asm("mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : sum(sums[i]), sum(sums[i + 1]), sum(sums[i + 4]), sum(sums[i + 5])                                 \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[i]), "r"(right[i + 1]))
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if constexpr (E == Element::i8) KITCHEN_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
      if constexpr (E == Element::u8) KITCHEN_MMA("m16n8k32", "s32.u8.u8.s32", "+r");
      if constexpr (E == Element::f16) KITCHEN_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
      if constexpr (E == Element::bf16) KITCHEN_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
    }
#undef KITCHEN_MMA
  }

  template <class T, class Combine>
  static KITCHEN_DEVICE T reduce_row(T value, Combine combine) {
    return reduce_lanes<4>(value, combine);
  }

  static KITCHEN_DEVICE Left bytes_to_left(const SumBytes& first, const SumBytes& second) {
    return {{first[0], first[1], second[0], second[1]}};
  }
  static KITCHEN_DEVICE constexpr int operand_byte(int column) { return column; }

  static KITCHEN_DEVICE Left halves_to_left(const SumHalves& halves) {
    return {{halves[0], halves[2], halves[1], halves[3]}};
  }
  // The inverse of right_row.
  static KITCHEN_DEVICE constexpr int operand_half(int column) {
    return (column & 12) >> 1 | (column & 2) << 2 | (column & 1);
  }

 private:
  // Four 8 x 16-byte matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
  static KITCHEN_DEVICE Chunk load_matrices(const Chunk* address) {
    Chunk words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(detail::shared_address(address))
                 : "memory");
    return words;
  }
};

}  // namespace kitchen
