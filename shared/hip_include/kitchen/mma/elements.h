// Which element types the target multiplies, and the type of their sums.
#pragma once

#include "kitchen/platform.h"

namespace kitchen {

// Whether the target's family lists the type in targets.json.
KITCHEN_DEVICE constexpr bool multiplies(Element element) {
  constexpr bool kListed[] = {KITCHEN_MULTIPLIES_I8,   KITCHEN_MULTIPLIES_U8,  KITCHEN_MULTIPLIES_I4,
                              KITCHEN_MULTIPLIES_E4M3, KITCHEN_MULTIPLIES_F16, KITCHEN_MULTIPLIES_BF16};
  return kListed[int(element)];
}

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
using SumOf = typename detail::SumType<is_integer(E)>::Type;

// A lane's share of a 16 x 16 product.
template <Element E>
using Sums = Packed<SumOf<E>, 8>;

// The same share with one byte an element, and with two.
using SumBytes = Packed<u32, 2>;
using SumHalves = Packed<u32, 4>;

}  // namespace kitchen
