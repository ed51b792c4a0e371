// Cuts long work into launches: a display driver resets the GPU after two seconds.
#pragma once

#include "kitchen/types.h"

namespace kitchen::attention {

// Calls body(first, count) on stretches of [first, end).
template <class Body>
void in_launches(i64 first, i64 end, i64 most, Body body) {
  most = lesser<i64>(most, 1 << 22);
  for (; first < end; first += most) body(first, lesser(most, end - first));
}

}  // namespace kitchen::attention
