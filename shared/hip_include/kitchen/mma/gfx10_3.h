// RDNA2 has no matrix unit. 8-bit integer products run on v_dot4, and fp16 ones on v_dot2. It has no bf16
// product: those operands are widened to fp32, which is exact, and take a fused multiply-add each.
//
// A lane holds all of its left row. Each half of the wave holds its eight right rows, 16 bytes to a lane,
// and a DPP row_share hands them round, so shared memory is read no more often than with WMMA.
#pragma once

#include "kitchen/floats.h"
#include "kitchen/mma/rdna.h"

namespace kitchen {

struct Mma : detail::WholeRowLayout {
  using Right = Chunk;
  static constexpr bool kHasMatrixUnit = false;

  static KITCHEN_DEVICE constexpr int right_row(int slot) { return slot; }

  template <class Tile>
  static KITCHEN_DEVICE Right load_right(const Tile& tile, int first, int step) {
    return load<Chunk>(tile.at(first, first_column() + lane_index() % 8, 2 * step + lane_index() / 8 % 2));
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply(Sums<E>& sums, const Left& left, const Right& right) {
    if constexpr (E == Element::u8) {
      multiply_unsigned(sums, left, right);
    } else {
      multiply_across_lanes<E>(sums, left, right);
    }
  }

 private:
  // Only the signed instruction can read another lane, so a b = (a - 128)(b - 128) + 128 (a + b - 128).
  static KITCHEN_DEVICE void multiply_unsigned(Sums<Element::u8>& sums, Left left, Right right) {
    u32 of_left = -128 * 32, of_right = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      of_left = add_bytes(left.chunks[0][word], add_bytes(left.chunks[1][word], of_left));
      of_right = add_bytes(right[word], of_right);
      left.chunks[0][word] ^= 0x80808080u, left.chunks[1][word] ^= 0x80808080u, right[word] ^= 0x80808080u;
    }
    of_right = 128 * (of_right + shuffle_xor<8>(of_right));
    static_for<8>([&](auto column) KITCHEN_INLINE {
      constexpr int kRowShare = 0x150 + decltype(column)::value;
      sums[column] += 128 * of_left + __builtin_amdgcn_update_dpp(0u, of_right, kRowShare, 0xf, 0xf, true);
    });
    multiply_across_lanes<Element::i8>(sums, left, right);
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply_across_lanes(Sums<E>& sums, const Left& left, const Right& right) {
    constexpr int kParts = E == Element::bf16 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) {
      const auto operand = [&](const Chunk& chunk) KITCHEN_INLINE {
        return E == Element::bf16 ? bit_cast<u32>(unpack(Dtype::bf16, chunk[i / 2], i % 2)) : chunk[i];
      };
      static_for<16>([&](auto source) KITCHEN_INLINE {
        constexpr int kLane = decltype(source)::value;
        add_product<E, kLane>(sums[kLane % 8], operand(right), operand(left.chunks[kLane / 8]));
      });
    }
  }

  // sum += (`shared` of lane Lane in this half) . own. The compiler would spend a move on each row_share.
  template <Element E, int Lane>
  static KITCHEN_DEVICE void add_product(SumOf<E>& sum, u32 shared, u32 own) {
#define KITCHEN_WITH_LANE(instruction)                                      \
  asm(instruction "_dpp %0, %1, %2 row_share:%3 row_mask:0xf bank_mask:0xf" \
      : "+v"(sum)                                                           \
      : "v"(shared), "v"(own), "n"(Lane))
    if constexpr (E == Element::i8) {
      KITCHEN_WITH_LANE("v_dot4c_i32_i8");
    } else if constexpr (E == Element::f16) {
      // It follows the wave's denormal mode, which keeps them.
      KITCHEN_WITH_LANE("v_dot2c_f32_f16");
    } else {
      static_assert(E == Element::bf16);
      KITCHEN_WITH_LANE("v_fmac_f32");
    }
#undef KITCHEN_WITH_LANE
  }
};

}  // namespace kitchen
