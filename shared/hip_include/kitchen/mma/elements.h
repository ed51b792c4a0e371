// The element types of a matrix product, and the type of its sums.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

enum class Element {
  i8,
  u8,
  e4m3,
  f16,
  bf16,
};

namespace detail {
template <bool Integer>
struct SumType {
  using Type = float;
};
template <>
struct SumType<true> {
  using Type = i32;
};
}  // namespace detail

template <Element E>
using SumOf = typename detail::SumType<E == Element::i8 || E == Element::u8>::Type;

// A lane's share of a 16 x 16 product.
template <Element E>
using Sums = Packed<SumOf<E>, 8>;

// The same share with one byte an element.
using SumBytes = Packed<u32, 2>;

}  // namespace kitchen
