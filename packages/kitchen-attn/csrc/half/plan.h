// The size of exact attention's workspace and launches: pure functions of the shape and the device.
#pragma once

#include "half/args.h"
#include "kitchen/host/hardware.h"

namespace kitchen::attention::exact {

// Of one head's K, or V.
inline i64 packed_bytes(i64 keys, int channels) {
  const Shape shape = shape_for(channels);
  return ceil_div<i64>(keys, shape.keys) * shape.tile_bytes();
}

// A display driver resets the GPU after two seconds. This is how many keys a multiprocessor takes one block
// through in half a second, at 2 GHz and a quarter of its peak. A block cannot be cut, so no call has more.
inline i64 most_keys(const Family& family, Element element, int channels) {
  constexpr double kClocksAtPeak = 0.5 * 2e9 / 4;
  const Shape shape = shape_for(channels);
  return i64(kClocksAtPeak * family.multiply_adds[int(element)] / (2 * shape.rows * shape.dim));
}

inline i64 blocks_per_launch(const Family& family, int multiprocessors, Element element, int channels,
                             i64 keys) {
  // The start and the end of a block cost about as much as this many more keys.
  constexpr int kOverhead = 128;
  const i64 each = greater<i64>(most_keys(family, element, channels) / (keys + kOverhead), 1);
  // Whole rounds of resident blocks, as nearly as can be said without their number.
  const i64 round = each >= 24 ? 24 : each >= 2 ? 2 : 1;
  return each / round * round * multiprocessors;
}

}  // namespace kitchen::attention::exact
