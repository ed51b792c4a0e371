// The online softmax of a wave's 16 query rows, between the two integer products.
//
// Each step's weights become bytes, 255 * 2^(score - the row's top score in this step), so that a step far
// below the row's maximum keeps its precision. Neither product's sums are ever converted:
//
// - Q . K starts from the bits of 1.5 * 2^23, and so ends as that float plus the sum.
// - V is unsigned, so P . V is not negative, and its bits are the subnormal float sum * 2^-149. One fma adds
//   it to the output, with the step's gain. V's offset of 128 comes off at the end.
//
// The weights are also summed before they are rounded. Keys under a 510th of their step's top round to
// nothing, however many they are; what they weighed goes to the mean of V.
#pragma once

#include "common/mask.h"
#include "int8/args.h"
#include "kitchen/mma/policy.h"

namespace kitchen::attention {

constexpr int kLaneRows = Mma::kLaneRows, kLaneColumns = Mma::kLaneColumns;
constexpr int kFragments = kTile / 16;
constexpr float kScoreOrigin = 0x1.8p23f;
constexpr i32 kScoreOriginBits = 0x4b400000;

using IntegerSums = Sums<Element::i8>;
using Columns = Packed<float, kLaneColumns>;
using PerRow = Packed<float, kLaneRows>;

// The key, of a tile's 64, in a column of a fragment of scores: the byte that its weight will have in the
// second product. A lane's first column and the rest add up.
KITCHEN_DEVICE constexpr int key_at(int fragment, int column) {
  return fragment / 2 * 32 + Mma::operand_byte(fragment % 2 * 16 + column);
}
KITCHEN_DEVICE int lane_first_key() { return key_at(0, Mma::first_column()); }

// A lane's keys have some of the tile's scales: this one, counted from its first.
KITCHEN_DEVICE constexpr int scale_at(int fragment, int column) { return key_at(fragment, column) / 4 % 4; }
using LaneScales = Packed<float, scale_at(1, kLaneColumns - 1) + 1>;
constexpr int kLaneScales = sizeof(LaneScales) / sizeof(float);

KITCHEN_DEVICE LaneScales load_lane_scales(const float* of_tile) {
  const u32 bytes = kLaneScales < kScalesPerTile ? opaque(lane_first_key() & 12) : 0;
  return load<LaneScales>(reinterpret_cast<const u8*>(of_tile) + bytes);
}

// With schedule_barrier(), it keeps a long run of loads from all being issued first, into too many registers.
KITCHEN_DEVICE float settled(float x) { return bit_cast<float>(opaque(bit_cast<u32>(x))); }

// Calls body(tile, r, fragment, column, values) on each run of four sums, seen as floats that it may change.
template <int Tiles, class Body>
KITCHEN_DEVICE void for_each_run(IntegerSums* sums, Body body) {
#pragma unroll
  for (int run = 0; run < Tiles * kFragments * 2; ++run) {
    if (run % 4 == 0) schedule_barrier();
    const int first = run % 2 * 4;
    Four values;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = bit_cast<float>(sums[run / 2][first + i]);
    body(run / 2 / kFragments, first / kLaneColumns, run / 2 % kFragments, first % kLaneColumns, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[run / 2][first + i] = bit_cast<i32>(settled(values[i]));
  }
}

// adjust(tile, r, key, scores) may change the scores of the lane's row r for four keys from `key` on.
template <int Tiles, class Adjust>
KITCHEN_DEVICE void adjust_scores(IntegerSums* scores, Adjust adjust) {
  const i64 first_key =
      opaque(lane_first_key());  // This is the rare path: keep its addresses out of the loop.
  for_each_run<Tiles>(scores, [&](int tile, int r, int f, int c, Four& values)
                                  KITCHEN_INLINE { adjust(tile, r, first_key + key_at(f, c), values); });
}

KITCHEN_DEVICE void add_to(Four& scores, float bias) {
#pragma unroll
  for (int c = 0; c < 4; ++c) scores[c] += bias;
}

KITCHEN_DEVICE void add_to(Four& scores, const Four& bias) {
#pragma unroll
  for (int c = 0; c < 4; ++c) scores[c] += bias[c];
}

// Takes all weight from the keys whose bits are set.
template <int Tiles>
KITCHEN_DEVICE void hide_keys(IntegerSums* scores, const u64 (&hidden)[Tiles]) {
  if (Tiles == 1 && !hidden[0]) return;  // With two tiles there are no registers for the branch.
  adjust_scores<Tiles>(scores, [&](int i, int, u32 key, Four& four) KITCHEN_INLINE {
#pragma unroll
    for (int c = 0; c < 4; ++c) four[c] = u32(hidden[i] >> key) >> c & 1 ? -kInfinity : four[c];
  });
}

// Whether any of the tiles has a key with a bias, or one that is set apart.
template <int Tiles>
KITCHEN_DEVICE bool has_bias(const LaneScales (&scales)[Tiles]) {
  return ballot((bit_cast<i32>(scales[0][0]) | bit_cast<i32>(scales[Tiles - 1][0])) < 0);
}

// One step's weights, for `Tiles` tiles of keys.
template <int Tiles>
struct Weights {
  SumBytes bytes[Tiles * kFragments];
  PerRow unrounded;  // the lane's sums, in which a byte's 1 is 2^kLog2ByteUnit
  PerRow top;

  KITCHEN_DEVICE Mma::Left operand(int slice) const {
    return Mma::bytes_to_left(bytes[2 * slice], bytes[2 * slice + 1]);
  }
};

// How a step's sums become exponents: sum * unit + offset, by row and by the key's scale.
template <int Tiles>
struct Exponents {
  static constexpr int kScales = Tiles * kLaneScales;
  static constexpr float kOfTop = 7.99435343686f + kLog2ByteUnit;  // for the byte 255
  float unit[kLaneRows][kScales], offset[kLaneRows][kScales];
  PerRow top;

  static KITCHEN_DEVICE constexpr int scale_of(int f, int c) {
    return f / kFragments * kLaneScales + scale_at(f % kFragments, c);
  }

  // For any scores, which it lowers by their top. A NaN counts as +inf, and ends as a NaN in the row's total.
  KITCHEN_DEVICE void fit(IntegerSums* scores) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = kLowest;
#pragma unroll
      for (int s = 0; s < kScales; ++s) unit[r][s] = 1, offset[r][s] = kOfTop;
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneColumns; ++i) {
        const float score = bit_cast<float>(scores[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns]);
        top[r] = fmax(top[r], fmin(score, kInfinity));
      }
      top[r] = Mma::reduce_row(top[r], Max());
    }
    for_each_run<Tiles>(scores,
                        [&](int, int r, int, int, Four& four) KITCHEN_INLINE { add_to(four, -top[r]); });
  }

  KITCHEN_DEVICE Weights<Tiles> apply(const IntegerSums* sums) const {
    Weights<Tiles> weights;
    weights.top = top;
    Four exact[2 * Tiles * kFragments];
#pragma unroll
    for (int run = 0; run < 2 * Tiles * kFragments; ++run) {
      const int f = run / 2, first = run % 2 * 4, r = first / kLaneColumns,
                s = scale_of(f, first % kLaneColumns);
      Four& w = exact[run];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        w[i] = fast_exp2(fma(bit_cast<float>(sums[f][first + i]), unit[r][s], offset[r][s]));
      weights.bytes[f][run % 2] = round_to_bytes(w[0], w[1], w[2], w[3]);
    }
    // RDNA issues these two at a time if they are in a run of their own, and in independent chains. With two
    // rows to a lane there are no registers for that.
    constexpr int kChains = kLaneRows == 1 ? 4 : 1;
    schedule_barrier();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float sum[kChains];
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneColumns; ++i) {
        const float weight = exact[i / 4 * kLaneRows + r][i % 4];
        sum[i % kChains] = i < kChains ? weight : sum[i % kChains] + weight;
      }
      weights.unrounded[r] = sum[0];
      if constexpr (kChains == 4) weights.unrounded[r] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
    }
    return weights;
  }
};

// The scales of a lane's query rows.
class RowScales {
 public:
  KITCHEN_DEVICE explicit RowScales(const float* of_wave, bool never_plain = false) {
    u32 largest = 0;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      scale_[r] = of_wave[Mma::row(r)];
      largest = greater(largest, bit_cast<u32>(scale_[r]));
    }
    const float limit = 0.25f * fast_rcp(bit_cast<float>(reduce_lanes(largest, Max())));
    limit_bits_ = uniform(limit > 0 && !never_plain ? bit_cast<u32>(fmin(limit, 1e30f)) : 0);
  }

  KITCHEN_DEVICE float operator[](int r) const { return scale_[r]; }

  // Whether plain() will do for the whole wave. As integers, negative and NaN scales are above the limit.
  template <int Tiles>
  KITCHEN_DEVICE bool is_plain(const LaneScales (&scales)[Tiles]) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < Tiles * kLaneScales; ++i) {
      largest = greater(largest, bit_cast<u32>(scales[i / kLaneScales][i % kLaneScales]));
    }
    return !ballot(largest >= limit_bits_);
  }

  // For keys without a bias, where one unit of a sum is a small step in the score.
  template <int Tiles>
  KITCHEN_DEVICE Exponents<Tiles> plain(const IntegerSums* sums, const LaneScales (&scales)[Tiles]) const {
    using Result = Exponents<Tiles>;
    Result result;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 highest[Result::kScales] = {};
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneColumns; ++i) {
        const int f = i / kLaneColumns, c = i % kLaneColumns, s = Result::scale_of(f, c);
        highest[s] = greater(highest[s], u32(sums[f][r * kLaneColumns + c]));
      }
      float top = 0;
#pragma unroll
      for (int s = 0; s < Result::kScales; ++s) {
        result.unit[r][s] = scale_[r] * scales[s / kLaneScales][s % kLaneScales];
        // Two units of room: the offset is rounded by up to one, and no weight may pass 255.
        const float score = (bit_cast<float>(highest[s]) - (kScoreOrigin - 2)) * result.unit[r][s];
        top = s ? fmax(top, score) : score;
      }
      result.top[r] = top = Mma::reduce_row(top, Max());
#pragma unroll
      for (int s = 0; s < Result::kScales; ++s) {
        result.offset[r][s] = fma(result.unit[r][s], -kScoreOrigin, Result::kOfTop - top);
        needed(bit_cast<u32>(result.offset[r][s]));
      }
    }
    return result;
  }

  // Turns the sums into the bits of scores.
  template <int Tiles>
  KITCHEN_DEVICE void to_scores(IntegerSums* sums, const LaneScales (&scales)[Tiles]) const {
    for_each_run<Tiles>(sums, [&](int tile, int r, int f, int c, Four& scores) KITCHEN_INLINE {
      const float unit = scale_[r] * fabs(scales[tile][scale_at(f, c)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = (scores[i] - kScoreOrigin) * unit;
    });
  }

 private:
  PerRow scale_;
  u32 limit_bits_;
};

}  // namespace kitchen::attention
