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

// Takes `Groups` fragments of scores at a time, and holds `Steps` fragments of weighted values.
template <Element E, int Groups, int Steps>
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

  // From products of Q and K. If the tile is `plain`, those times `unit` are its scores in log2 units. In any
  // case to_scores(products) makes them the scores.
  template <class ToScores>
  KITCHEN_DEVICE void weigh(Weights& weights, Scores& products, bool plain, float unit, ToScores to_scores) {
    PerRow added;
    if (plain) {
      added = raise(weights, products,
                    [&](float product, int r) KITCHEN_INLINE { return fma(product, unit, offset_[r]); });
      bool fits = true;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) fits &= added[r] <= kMostAdded;
      plain = !ballot(!fits);
    }
    if (__builtin_expect(!plain, 0)) {
      to_scores(products);
      follow(products);
      added = raise(weights, products, [&](float score, int r) KITCHEN_INLINE {
        return fma(score - reference_[r], kLog2E, kLog2Base);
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
    }
    PerRow added;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) added[r] = partial[r][0] + partial[r][1];
    return added;
  }

  // Moves the references up to the highest scores, if any is too far behind.
  KITCHEN_DEVICE void follow(const Scores& scores) {
    PerRow top = reference_;
    bool behind = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int i = 0; i < Groups * kLaneColumns; ++i) {
        top[r] = fmax(top[r], scores[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns]);
      }
      behind |= top[r] - reference_[r] > kMostAhead;
    }
    if (!ballot(behind)) return;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = Mma::reduce_row(top[r], Max());
      const float factor = fast_exp2((reference_[r] - top[r]) * kLog2E);
      reference_[r] = top[r];
      // Where a rounding of the exponent could be a large factor, no tile passes the test.
      offset_[r] = fabs(top[r]) < 1024 ? fma(top[r], -kLog2E, kLog2Base) : kInfinity;
      total[r] *= factor;
#pragma unroll
      for (int i = 0; i < Steps * kLaneColumns; ++i) {
        sums[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns] *= factor;
      }
    }
  }

  PerRow reference_, offset_;
};

}  // namespace kitchen::attention::exact
