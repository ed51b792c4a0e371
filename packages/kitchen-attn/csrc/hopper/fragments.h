// Between wgmma's sums and the matrix policy's fragments. Only the names of registers change.
#pragma once

#include "kitchen/hopper/wgmma.h"

namespace kitchen::attention {

// Where wgmma has element i of a policy's fragment.
KITCHEN_DEVICE constexpr int register_of(int fragment, int i) {
  return 8 * fragment + (i & 1) + (i & 2) * 2 + (i & 4) / 2;
}

// The row of the right operand that gives that element, less 2 * (lane % 4).
KITCHEN_DEVICE constexpr int column_of(int fragment, int i) { return 16 * fragment + (i & 2) * 4 + (i & 1); }

template <class T, int Count>
KITCHEN_DEVICE Packed<T, 8> fragment_of(const T (&sums)[Count], int fragment) {
  Packed<T, 8> result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result[i] = sums[register_of(fragment, i)];
  return result;
}

template <class T, int Count>
KITCHEN_DEVICE void to_fragments(Packed<T, 8> (&fragments)[Count], const T (&sums)[8 * Count]) {
#pragma unroll
  for (int f = 0; f < Count; ++f) fragments[f] = fragment_of(sums, f);
}

template <class T, int Count>
KITCHEN_DEVICE void from_fragments(T (&sums)[8 * Count], const Packed<T, 8> (&fragments)[Count]) {
#pragma unroll
  for (int i = 0; i < 8 * Count; ++i) sums[register_of(i / 8, i % 8)] = fragments[i / 8][i % 8];
}

}  // namespace kitchen::attention
