// A wave's 16 queries, as the left operands of the products with K.
#pragma once

#include "half/args.h"
#include "half/numbers.h"
#include "half/softmax.h"

namespace kitchen::attention::exact {

// What the policies' loads take. Reading it has no bank conflicts on any family.
struct PackedFragment {
  Chunk halves[2][16];

  KITCHEN_DEVICE const Chunk* at(int, int row, int chunk) const { return &halves[chunk][row]; }
};
static_assert(sizeof(PackedFragment) == kFragmentBytes);

// `Steps` fragments of 16 channels. Up to 128 channels stay in registers, ready for use. Beyond that there
// are too few: the last steps go to shared memory, and where both halves of the wave must hold all of an
// operand's row, the others are kept as halves and joined at each use.
template <Element E, int Steps, int Threads>
class Queries {
 public:
  // address_of(row) is where a row's `channels` channels start. Gives a NaN for each row in which this lane
  // read one or an infinity, and else 0: an infinity might make every score -inf, and the result zero.
  //
  // A lane reads the channels that it would hold of sums, and K's are packed in the order that this gives.
  template <class AddressOf>
  KITCHEN_DEVICE PerRow read(AddressOf address_of, int channels) {
    Packed<Run, kLaneRows> runs[Steps] = {};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const u16* from = address_of(Mma::row(r)) + Mma::first_column();
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        if (16 * step + Mma::first_column() < channels) runs[step][r] = load<Run>(from + 16 * step);
      }
    }
    PerRow zero_or_nan;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      bool finite = true;
#pragma unroll
      for (int step = 0; step < Steps; ++step) finite &= all_finite(dtype_of(E), runs[step][r]);
      zero_or_nan[r] = finite ? 0 : bit_cast<float>(u32{kNanPair});
    }
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
      if constexpr (kWide) {
        held_[step] = bit_cast<Words>(runs[step]);
      } else {
        held_[step] = bit_cast<Words>(Mma::halves_to_left(bit_cast<SumHalves>(runs[step])));
      }
    }
    if constexpr (kWide) put_away(runs);
    return zero_or_nan;
  }

  // A barrier must come between read() and this.
  KITCHEN_DEVICE Mma::Left operand(int step) {
    if constexpr (kWide) {
      if (step >= kHeld) return Mma::load_left(shared_[step - kHeld], 0, 0);
    }
    if constexpr (kWholeRows) {
      // The compiler would join or widen them once, before the loop, into more registers than there are.
#pragma unroll
      for (u32& word : held_[step].values) word = opaque(word);
    }
    if constexpr (kWide) {
      return Mma::halves_to_left(held_[step]);
    } else {
      return bit_cast<Mma::Left>(held_[step]);
    }
  }

 private:
  static constexpr bool kWide = Steps > 8, kWholeRows = sizeof(Mma::Left) > sizeof(SumHalves);
  // With these, the widest kernel fills RDNA3's 64 KiB of shared memory, or NVIDIA's 48.
  static constexpr int kShared = !kWide ? 0 : kWholeRows ? 6 : 2, kHeld = Steps - kShared;

  using Run = Packed<u32, kLaneColumns / 2>;
  using Words = Packed<u32, kWide ? 4 : sizeof(Mma::Left) / 4>;

  KITCHEN_DEVICE void put_away(const Packed<Run, kLaneRows> (&runs)[Steps]) {
    static KITCHEN_SHARED PackedFragment storage[Threads / kWaveSize][kShared];
    shared_ = storage[wave_index()];
#pragma unroll
    for (int i = 0; i < 4 * kShared; ++i) {
      const int step = i / 4, r = i % 4 * 2 / kLaneColumns, column = i % 4 * 2 % kLaneColumns;
      const u32 word = Mma::operand_half(Mma::first_column() + column) / 2;
      store(&shared_[step].halves[word / 4][Mma::row(r)][word % 4], runs[kHeld + step][r][column / 2]);
    }
  }

  Words held_[kHeld];
  PackedFragment* shared_;
};

}  // namespace kitchen::attention::exact
