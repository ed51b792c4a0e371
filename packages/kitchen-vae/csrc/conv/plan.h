// The sizes of a convolution, and how the portable loop steps through its depth.
#pragma once

#include <array>
#include <iterator>

#include "conv/args.h"
#include "kitchen/tile/choice.h"

namespace kitchen::vae {

constexpr int kPortableTileCount = std::size(kConvTiles);

struct ConvProblem {
  std::array<i64, 5> weight, out;  // their shapes; a pixel's channels are a multiple of 16 bytes
  std::array<int, 3> strides;
  Element element;

  i64 filters() const { return weight[0]; }
  i64 channel_bytes() const { return size_of(element) * weight[1]; }
  i64 taps() const { return weight[2] * weight[3] * weight[4]; }
  ProductSize size() const {
    return {out[0] * out[2] * out[3] * out[4], filters(), taps() * channel_bytes(), element};
  }
};

inline Leap plan_leap(const ConvArgs& args, int pixel_bytes, int step_bytes) {
  Leap leap = {.steps = lesser(pixel_bytes, kLongestLeapBytes) / step_bytes};
  while (leap.steps > 1 && pixel_bytes % (leap.steps * step_bytes)) --leap.steps;
  leap.steps = greater(leap.steps, 1);
  const int* taps = args.geometry.taps;
  const int radixes[] = {taps[0], taps[1], taps[2], pixel_bytes / 16};
  const i64 digit_bytes[] = {args.x.frame_bytes, args.x.row_bytes, args.x.pixel_bytes, 16};
  for (int i = 3, chunks = leap.steps * step_bytes / 16; i >= 0; chunks /= radixes[i--]) {
    leap.radixes[i] = Divisor::of(radixes[i]);
    leap.digits[i] = i ? chunks % radixes[i] : chunks;
    leap.bytes += leap.digits[i] * digit_bytes[i];
    if (i) leap.carry_bytes[i] = digit_bytes[i - 1] - radixes[i] * digit_bytes[i];
  }
  return leap;
}

}  // namespace kitchen::vae
