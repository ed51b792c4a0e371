// The online softmax of 16 query rows, between the two 16-bit products.
//
// A weight is kBase * e^(score - reference), where the row's reference is a score that it has seen, and not
// far below the highest. Most tiles need no maximum for that: their weights are made against the reference as
// it stands, and if their sum is small enough then so is each. Only a tile that fails this test, or that a
// mask changes, takes the careful path. That one keeps scores in natural units until the reference is off, so
// every finite bias stays finite.
//
// The total is that of the weights before they are rounded to 16 bits.
#pragma once

#include "common/mask.h"
#include "kitchen/mma/policy.h"

namespace kitchen::attention::exact {

constexpr int kLaneRows = Mma::kLaneRows, kLaneColumns = Mma::kLaneColumns;

using Fragment = Packed<float, 8>;
using PerRow = Packed<float, kLaneRows>;

KITCHEN_DEVICE constexpr Dtype dtype_of(Element element) {
  return element == Element::f16 ? Dtype::f16 : Dtype::bf16;
}

// From a product of Q and K to its score, in both units.
struct Scale {
  float natural, log2;

  KITCHEN_DEVICE explicit Scale(float scale) : natural(scale), log2(scale * kLog2E) {}
};

// Takes `Groups` fragments of scores at a time, and holds `Steps` fragments of weighted values. With `Wary`,
// an infinite product fails the test too: that is for operands which no packing has looked through.
template <Element E, int Groups, int Steps, bool Wary = false>
class Softmax {
 public:
  using Scores = Fragment[Groups];
  using Weights = SumHalves[Groups];

  Fragment sums[Steps] = {};
  // This lane's share. A NaN here makes the whole row one.
  PerRow total = {};

  KITCHEN_DEVICE Softmax() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) reference_[r] = kLowest, offset_[r] = kInfinity;
  }

  // From products of Q and K. add_mask(scores) changes nothing if the tile is `plain`.
  template <class AddMask>
  KITCHEN_DEVICE void weigh(Weights& weights, Scores& products, const Scale& scale, bool plain,
                            AddMask add_mask) {
    PerRow added = {};
    bool done = false;
    if (plain) {
      added = raise(weights, products, [&](float product, int r) KITCHEN_INLINE {
        return fma(product, scale.log2, offset_[r]);
      });
      if constexpr (Wary) notice_infinities(added, products);
      bool fits = true;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) fits &= added[r] <= kMostAdded;
      done = !ballot(!fits);
    }
    if (__builtin_expect(!done, 0)) {
      // A row that passed the test repeats its arithmetic, so that no bit of it depends on the other rows.
      bool passed[kLaneRows];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        passed[r] = plain && !Mma::reduce_row(u32(!(added[r] <= kMostAdded)), Max());
#pragma unroll
        for (int i = 0; i < Groups * kLaneColumns; ++i) at(products, r, i) *= passed[r] ? 1 : scale.natural;
      }
      add_mask(products);
      follow(products, passed);
      added = raise(weights, products, [&](float score, int r) KITCHEN_INLINE {
        return fma(score - (passed[r] ? 0 : reference_[r]), passed[r] ? scale.log2 : kLog2E,
                   passed[r] ? offset_[r] : kLog2Base);
      });
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) total[r] += added[r];
  }

  struct Outcome {
    float factor;  // from the sums to the average: 0 for a row with no key
    float lse;
  };

  KITCHEN_DEVICE Outcome finish(int r) const {
    const float all = Mma::reduce_row(total[r], Sum());
    return {all == 0 ? 0 : fast_rcp(all), fma(fast_log2(all / kBase), 1 / kLog2E, reference_[r])};
  }

 private:
  // fp16 needs its range for weak keys: with this base it keeps every bit down to 2^-22 of the reference.
  static constexpr int kLog2Base = E == Element::f16 ? 8 : 0;
  static constexpr float kBase = 1 << kLog2Base, kMostAdded = 255 * kBase;
  // A lane's scores this far above the reference still pass the test.
  static constexpr float kMostAhead = 2;
  static_assert(Groups * kLaneColumns * 7.4f <= 255);

  // Makes the weights 2^exponent(value, r), and gives their sums.
  template <class Exponent>
  static KITCHEN_DEVICE PerRow raise(Weights& weights, const Scores& values, Exponent exponent) {
    // Two sums a row, which RDNA can add in one instruction.
    float partial[kLaneRows][2];
#pragma unroll
    for (int i = 0; i < 4 * Groups; ++i) {
      const int group = i / 4, first = i % 4 * 2, r = first / kLaneColumns;
      float pair[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        pair[c] = fast_exp2(exponent(values[group][first + c], r));
        partial[r][c] = group == 0 && first % kLaneColumns == 0 ? pair[c] : partial[r][c] + pair[c];
      }
      weights[group][i % 4] =
          E == Element::f16 ? pack_f16(pair[0], pair[1]) : pack_bf16_quickly(pair[0], pair[1]);
      // Here the additions that round bf16 share their instructions with those of the sums.
      if constexpr (E == Element::bf16) needed(weights[group][i % 4]);
    }
    PerRow added;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) added[r] = partial[r][0] + partial[r][1];
    return added;
  }

  static KITCHEN_DEVICE void notice_infinities(PerRow& added, Scores& products) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float any = 0;
#pragma unroll
      for (int i = 0; i < Groups * kLaneColumns; i += 2)
        any = fma(at(products, r, i), at(products, r, i + 1), any);
      added[r] = fma(any, 0.0f, added[r]);
    }
  }

  // Moves a row's reference up to its highest score, if it is too far behind.
  KITCHEN_DEVICE void follow(Scores& scores, const bool (&passed)[kLaneRows]) {
    PerRow next;
    bool moves = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float top = kLowest;
#pragma unroll
      for (int i = 0; i < Groups * kLaneColumns; ++i) top = fmax(top, at(scores, r, i));
      top = Mma::reduce_row(top, Max());
      next[r] = !passed[r] && top - reference_[r] > kMostAhead ? top : reference_[r];
      moves |= next[r] != reference_[r];
    }
    if (!ballot(moves)) return;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float factor = next[r] == reference_[r] ? 1 : fast_exp2((reference_[r] - next[r]) * kLog2E);
      reference_[r] = next[r];
      // Where a rounding of the exponent could be a large factor, no tile passes the test.
      offset_[r] = fabs(next[r]) < 1024 ? fma(next[r], -kLog2E, kLog2Base) : kInfinity;
      total[r] *= factor;
#pragma unroll
      for (int i = 0; i < Steps * kLaneColumns; ++i) at(sums, r, i) *= factor;
    }
  }

  // The i-th of the values that this lane has in its row r.
  static KITCHEN_DEVICE float& at(Fragment* fragments, int r, int i) {
    return fragments[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns];
  }

  PerRow reference_, offset_;
};

}  // namespace kitchen::attention::exact
