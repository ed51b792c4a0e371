// A source, for tile/product.h, whose rows are the input windows of output pixels, read in place.
#pragma once

#include "conv/args.h"
#include "kitchen/platform.h"

namespace kitchen::vae {

// Never written, but a constant would live in another address space.
alignas(16) __attribute__((device)) u8 zeros[kLongestLeapBytes];

struct Pixel {
  int item, at[3];

  KITCHEN_DEVICE Pixel(const ConvArgs& args, u32 index) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) at[axis] = args.out_extents[axis].take(index);
    item = index;
  }
};

// A place along the depth, as the digits of a Leap.
struct DepthCursor {
  int digits[4] = {};

  // Returns how far that moves in x.
  KITCHEN_DEVICE i64 advance(const Leap& leap) {
    i64 bytes = leap.bytes;
    bool carry = false;
#pragma unroll
    for (int i = 3; i > 0; --i) {
      digits[i] += leap.digits[i] + carry;
      carry = digits[i] >= int(leap.radixes[i].value);
      digits[i] -= carry ? int(leap.radixes[i].value) : 0;
      bytes += carry ? leap.carry_bytes[i] : 0;
    }
    digits[0] += leap.digits[0] + carry;
    return bytes;
  }

  // One bit for the tap along each axis.
  KITCHEN_DEVICE u32 tap_bits() const {
    return 1u << digits[0] | 1u << kMostPaddedTaps << digits[1] | 1u << 2 * kMostPaddedTaps << digits[2];
  }
};

// Each pass has its window's address, and a mask of the taps that fall into the padding. Within a leap a step
// costs only the additions to the pointers. No load is skipped, since the compiler would wait for one under a
// branch at once, not a step later: a lane in the padding reads `zeros`. As in MatrixSource, a short step
// comes first.
template <class Staging>
class GatherSource {
  static constexpr int kPasses = Staging::kPasses, kStepChunks = Staging::kChunksPerRow;
  static constexpr int kStepBytes = 16 * kStepChunks;

 public:
  KITCHEN_DEVICE GatherSource(const ConvArgs& args, int first_row) : args_(args) {
    const ConvGeometry& geometry = args.geometry;
    const int chunk = Staging::chunk() - int(-args.depth_bytes / 16 % kStepChunks);
    in_first_step_ = chunk >= 0;
    // Starts kStepChunks taps of T early, so that nothing negative is divided.
    const Divisor* radixes = args.leap.radixes;
    u32 rest = chunk + kStepChunks * radixes[1].value * radixes[2].value * radixes[3].value;
#pragma unroll
    for (int i = 3; i > 0; --i) cursor_.digits[i] = radixes[i].take(rest);
    cursor_.digits[0] = int(rest) - kStepChunks;

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Pixel pixel(args, lesser(first_row + Staging::row(pass), args.pixels - 1));
      int at[3];
      outside_[pass] = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const int first = pixel.at[axis] * geometry.strides[axis] - geometry.before[axis];
        at[axis] = first + cursor_.digits[axis];
        const u32 inside = taps_below(geometry.extents[axis] - first) & ~taps_below(-first);
        outside_[pass] |= (taps_below(kMostPaddedTaps) & ~inside) << axis * kMostPaddedTaps;
      }
      windows_[pass] = args.x.at(pixel.item, at[0], at[1], at[2]) + cursor_.digits[3] * 16;
    }
  }

  KITCHEN_DEVICE void fetch_first() {
    land(in_first_step_);
    read();
  }

  KITCHEN_DEVICE void fetch() { step(0, kStepBytes); }

  // An odd step reads at a constant offset, so the pointers move only on even ones.
  KITCHEN_DEVICE void fetch_in_pairs(int parity) { step(parity * kStepBytes, parity ? 0 : 2 * kStepBytes); }

  KITCHEN_DEVICE Chunk chunk(int pass) const { return stored_[pass]; }

 private:
  static KITCHEN_DEVICE u32 taps_below(int count) {
    return (1u << lesser(greater(count, 0), kMostPaddedTaps)) - 1;
  }

  KITCHEN_DEVICE void step(int offset, int advance) {
    if (--steps_left_ == 0) {
      const i64 bytes = cursor_.advance(args_.leap);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) windows_[pass] += bytes;
      land(true);
      move_pointers(-offset);
    } else {
      move_pointers(advance);
    }
    read(offset);
  }

  KITCHEN_DEVICE void move_pointers(int bytes) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) pointers_[pass] += bytes;
  }

  KITCHEN_DEVICE void land(bool wanted) {
    steps_left_ = args_.leap.steps;
    const u32 taps = wanted && args_.padded ? cursor_.tap_bits() : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      pointers_[pass] = wanted && (outside_[pass] & taps) == 0 ? windows_[pass] : zeros;
    }
  }

  KITCHEN_DEVICE void read(int offset = 0) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) stored_[pass] = load<Chunk>(pointers_[pass] + offset);
  }

  const ConvArgs& args_;
  bool in_first_step_;
  int steps_left_;
  DepthCursor cursor_;
  const u8 *windows_[kPasses], *pointers_[kPasses];
  u32 outside_[kPasses];
  Chunk stored_[kPasses];
};

}  // namespace kitchen::vae
