// RDNA3 WMMA. Lane l holds all of operand row l % 16, and both halves of the wave must agree.
#pragma once

#include "kitchen/mma/rdna.h"

namespace kitchen {

struct Mma : detail::WholeRowLayout {
  using Right = Left;
  static constexpr bool kHasMatrixUnit = true;

  // The instruction deals its results to the two halves in turn. This order makes each half's a run.
  static KITCHEN_DEVICE constexpr int right_row(int slot) { return (slot & 1) << 3 | slot >> 1; }

  template <class Tile>
  static KITCHEN_DEVICE Right load_right(const Tile& tile, int first, int step) {
    return load_left(tile, first, step);
  }

  template <Element E>
  static KITCHEN_DEVICE void multiply(Sums<E>& sums, const Left& left, const Right& right) {
    using detail::Vector;
    auto c = bit_cast<Vector<SumOf<E>, 8>>(sums);
    if constexpr (E == Element::f16) {
      using Operand = Vector<_Float16, 16>;
      c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Operand>(right), bit_cast<Operand>(left), c);
    } else if constexpr (E == Element::bf16) {
      using Operand = Vector<i16, 16>;
      c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Operand>(right), bit_cast<Operand>(left), c);
    } else if constexpr (E == Element::i4) {
      using Operands = Packed<Vector<i32, 2>, 4>;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        c = __builtin_amdgcn_wmma_i32_16x16x16_iu4_w32(true, bit_cast<Operands>(right)[i], true,
                                                       bit_cast<Operands>(left)[i], c, false);
      }
    } else {
      static_assert(E == Element::i8 || E == Element::u8);
      using Operand = Vector<i32, 4>;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(E == Element::i8, bit_cast<Operand>(right.chunks[i]),
                                                       E == Element::i8, bit_cast<Operand>(left.chunks[i]), c,
                                                       false);
      }
    }
    sums = bit_cast<Sums<E>>(c);
  }
};

}  // namespace kitchen
