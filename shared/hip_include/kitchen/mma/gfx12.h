// RDNA4 WMMA. Lane l holds bytes 16 * (l / 16) onward of operand row l % 16: one 16-byte read.
//
// That is not the order in which the instruction numbers k, but both operands share it, so the sum is the
// same. With elements of 8 bits or 4 a fragment feeds two instructions.
#pragma once

#include "kitchen/mma/rdna.h"

namespace kitchen {

struct Mma : detail::RdnaLayout {
  using Left = Chunk;
  using Right = Chunk;
  static constexpr bool kHasMatrixUnit = true;

  static KITCHEN_DEVICE constexpr int right_row(int slot) { return slot; }

  template <class Tile>
  static KITCHEN_DEVICE Left load_left(const Tile& tile, int first, int step) {
    return load<Chunk>(tile.at(first, row(0), 2 * step + half()));
  }

  template <class Tile>
  static KITCHEN_DEVICE Right load_right(const Tile& tile, int first, int step) {
    return load_left(tile, first, step);
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply(Sums<E>& sums, const Left& left, const Right& right) {
    using detail::Vector;
    auto c = bit_cast<Vector<SumOf<E>, 8>>(sums);
    if constexpr (E == Element::f16) {
      using Operand = Vector<_Float16, 8>;
      c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Operand>(right), bit_cast<Operand>(left),
                                                           c);
    } else if constexpr (E == Element::bf16) {
      using Operand = Vector<i16, 8>;
      c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Operand>(right), bit_cast<Operand>(left),
                                                            c);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Vector<i32, 2> a = {i32(right[i]), i32(right[i + 1])}, b = {i32(left[i]), i32(left[i + 1])};
        if constexpr (E == Element::e4m3) {
          c = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, c);
        } else if constexpr (E == Element::i4) {
          c = __builtin_amdgcn_wmma_i32_16x16x32_iu4_w32_gfx12(true, a, true, b, c, false);
        } else {
          static_assert(E == Element::i8 || E == Element::u8);
          c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(E == Element::i8, a, E == Element::i8, b, c,
                                                               false);
        }
      }
    }
    sums = bit_cast<Sums<E>>(c);
  }

  static KITCHEN_DEVICE Left bytes_to_left(const SumBytes& first, const SumBytes& second) {
    return {{first[0], first[1], second[0], second[1]}};
  }
  static KITCHEN_DEVICE constexpr int operand_byte(int column) {
    return (column & 7) | (column & 8) << 1 | (column & 16) >> 1;
  }
  static KITCHEN_DEVICE Left halves_to_left(const SumHalves& halves) { return halves; }
};

}  // namespace kitchen
