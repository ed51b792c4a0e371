// The online softmax of a wave's 16 query rows, between the two integer products.
//
// Each step's weights become bytes, 255 * 2^(score - the row's top score in this step), so that a step far
// below the row's maximum keeps its precision. Neither product's sums are ever converted:
//
// - Q . K starts from the bits of 1.5 * 2^23, and so ends as that float plus the sum.
// - V is unsigned, so P . V is not negative, and its bits are the subnormal float sum * 2^-149. One fma adds
//   it to the output, with the step's gain. V's offset of 128 comes off at the end.
//
// Gains are relative to a reference that follows the running maximum only when that is far ahead, so the
// output is hardly ever rescaled.
#pragma once

#include "attention_mask.h"
#include "kitchen/mma/policy.h"

namespace kitchen::attention {

constexpr int kLaneRows = Mma::kLaneRows, kLaneColumns = Mma::kLaneColumns;
constexpr int kFragments = kTile / 16;
constexpr float kScoreOrigin = 0x1.8p23f;
constexpr i32 kScoreOriginBits = 0x4b400000;

using IntegerSums = Sums<Element::i8>;
using PerRow = Packed<float, kLaneRows>;

// The key, of a tile's 64, in a column of a fragment of scores: the byte that its weight will have in the
// second product. A lane's first column and the rest add up.
KITCHEN_DEVICE constexpr int key_at(int fragment, int column) {
  return fragment / 2 * 32 + Mma::operand_byte(fragment % 2 * 16 + column);
}
KITCHEN_DEVICE int lane_first_key() { return key_at(0, Mma::first_column()); }

// A lane's keys have some of the tile's scales: this one, counted from its first.
KITCHEN_DEVICE constexpr int scale_at(int fragment, int column) { return key_at(fragment, column) / 4 % 4; }
constexpr int kLaneScales = kIsa == Isa::gfx12 ? 4 : kLaneColumns / 4;
using LaneScales = Packed<float, kLaneScales>;

KITCHEN_DEVICE LaneScales load_lane_scales(const float* of_tile) {
  static_assert(kLaneScales == scale_at(1, kLaneColumns - 1) + 1);
  return load<LaneScales>(of_tile + (kLaneScales < kScalesPerTile ? lane_first_key() / 4 % 4 : 0));
}

// Calls body(tile, r, fragment, column, values) on each run of four sums, seen as floats that it may change.
template <int Tiles, class Body>
KITCHEN_DEVICE void for_each_run(IntegerSums* sums, Body body) {
  static_for<Tiles * kFragments * 2>([&](int run) KITCHEN_INLINE {
    const int first = run % 2 * 4;
    Four values;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = bit_cast<float>(sums[run / 2][first + i]);
    body(run / 2 / kFragments, first / kLaneColumns, run / 2 % kFragments, first % kLaneColumns, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[run / 2][first + i] = bit_cast<i32>(values[i]);
  });
}

// adjust(tile, r, key, scores) may change the scores of the lane's row r for four keys from `key` on.
template <int Tiles, class Adjust>
KITCHEN_DEVICE void adjust_scores(IntegerSums* scores, Adjust adjust) {
  for_each_run<Tiles>(scores, [&](int tile, int r, int f, int c, Four& values) KITCHEN_INLINE {
    adjust(tile, r, lane_first_key() + key_at(f, c), values);
  });
}

// One step's weights, for `Tiles` tiles of keys.
template <int Tiles>
struct Weights {
  SumBytes bytes[Tiles * kFragments];
  PerRow top;

  KITCHEN_DEVICE Mma::Left operand(int slice) const {
    return Mma::bytes_to_left(bytes[2 * slice], bytes[2 * slice + 1]);
  }
};

// From integer scores to weights.
class Weigher {
 public:
  KITCHEN_DEVICE explicit Weigher(const float* row_scales) {
    u32 largest = 0;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      scale[r] = row_scales[Mma::row(r)];
      largest = greater(largest, bit_cast<u32>(scale[r]));
    }
    const float limit = 0.25f * fast_rcp(bit_cast<float>(largest));
    limit_bits_ = limit > 0 ? bit_cast<u32>(fmin(limit, 1e30f)) : 0;
  }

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
  KITCHEN_DEVICE Weights<Tiles> plain(const IntegerSums* sums, const LaneScales (&scales)[Tiles]) const {
    constexpr int kScales = Tiles * kLaneScales;
    const auto scale_of = [](int f, int c) KITCHEN_INLINE {
      return f / kFragments * kLaneScales + scale_at(f % kFragments, c);
    };
    Weights<Tiles> weights;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 highest[kScales] = {};
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneColumns; ++i) {
        const int f = i / kLaneColumns, c = i % kLaneColumns;
        highest[scale_of(f, c)] = greater(highest[scale_of(f, c)], u32(sums[f][r * kLaneColumns + c]));
      }
      float unit[kScales], offset[kScales], top = 0;
#pragma unroll
      for (int s = 0; s < kScales; ++s) {
        unit[s] = scale[r] * scales[s / kLaneScales][s % kLaneScales];
        // Two units of room: `offset` is rounded by up to one, and no weight may pass 255.
        const float score = (bit_cast<float>(highest[s]) - (kScoreOrigin - 2)) * unit[s];
        top = s ? fmax(top, score) : score;
      }
      weights.top[r] = top = Mma::reduce_row(top, Max());
#pragma unroll
      for (int s = 0; s < kScales; ++s) offset[s] = fma(unit[s], -kScoreOrigin, kTopExponent - top);
      to_bytes(weights, r, [&](int f, int c) KITCHEN_INLINE {
        return fma(bit_cast<float>(sums[f][r * kLaneColumns + c]), unit[scale_of(f, c)],
                   offset[scale_of(f, c)]);
      });
    }
    return weights;
  }

  // Turns the sums into the bits of scores, then does as adjust_scores().
  template <int Tiles, class Adjust>
  KITCHEN_DEVICE void to_scores(IntegerSums* sums, const LaneScales (&scales)[Tiles], Adjust adjust) const {
    for_each_run<Tiles>(sums, [&](int tile, int r, int f, int c, Four& scores) KITCHEN_INLINE {
      const float unit = scale[r] * fabs(scales[tile][scale_at(f, c)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = (scores[i] - kScoreOrigin) * unit;
      adjust(tile, r, lane_first_key() + key_at(f, c), scores);
    });
  }

  // For any scores. A NaN counts as +inf, which ends as a NaN in the row's total.
  template <int Tiles>
  static KITCHEN_DEVICE Weights<Tiles> general(const IntegerSums* scores) {
    Weights<Tiles> weights;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const auto score = [&](int f, int c)
                             KITCHEN_INLINE { return bit_cast<float>(scores[f][r * kLaneColumns + c]); };
      float top = kLowest;
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneColumns; ++i) {
        top = fmax(top, fmin(score(i / kLaneColumns, i % kLaneColumns), kInfinity));
      }
      weights.top[r] = top = Mma::reduce_row(top, Max());
      to_bytes(weights, r, [&](int f, int c) KITCHEN_INLINE { return score(f, c) - top + kTopExponent; });
    }
    return weights;
  }

  PerRow scale;

 private:
  static constexpr float kTopExponent = 7.99435343686f + kLog2ByteUnit;  // of the byte 255

  template <int Tiles, class Exponent>
  static KITCHEN_DEVICE void to_bytes(Weights<Tiles>& weights, int r, Exponent exponent) {
#pragma unroll
    for (int f = 0; f < Tiles * kFragments; ++f) {
#pragma unroll
      for (int c = 0; c < kLaneColumns; c += 4) {
        weights.bytes[f][(r * kLaneColumns + c) / 4] =
            round_to_bytes(fast_exp2(exponent(f, c)), fast_exp2(exponent(f, c + 1)),
                           fast_exp2(exponent(f, c + 2)), fast_exp2(exponent(f, c + 3)));
      }
    }
  }

  u32 limit_bits_;
};

// The weighted sum of `Channels` channels of V, and the sum of the weights.
template <int Channels>
class Average {
 public:
  KITCHEN_DEVICE Average() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) reference_[r] = kLowest;
  }

  // Counts a step's weights in, and gives the gain for add().
  template <int Tiles>
  KITCHEN_DEVICE PerRow admit(const Weights<Tiles>& weights) {
    bool ahead = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) ahead |= weights.top[r] - reference_[r] > kMostAhead;
    if (__builtin_expect(ballot(ahead) != 0, 0)) rescale(weights.top);
    PerRow gain;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 sum = 0;
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneWords; ++i) {
        sum = add_bytes(weights.bytes[i / kLaneWords][r * kLaneWords + i % kLaneWords], sum);
      }
      gain[r] = fast_exp2(weights.top[r] - reference_[r] + kGainExponent);
      total_[r] = fma(bit_cast<float>(sum), gain[r], total_[r]);
    }
    return gain;
  }

  KITCHEN_DEVICE void add(int fragment, const IntegerSums& sums, const PerRow& gain) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[fragment][i] = fma(bit_cast<float>(sums[i]), gain[i / kLaneColumns], sums_[fragment][i]);
    }
  }

  // After the last step: log2 of a row's total weight, which code() needs to have been asked for.
  KITCHEN_DEVICE float finish(int r) {
    const float total = Mma::reduce_row(total_[r], Sum());
    total_[r] = total == 0 ? 0 : 1 / total;
    return reference_[r] + fast_log2(total * (0x1p53f / 255));  // 53 = 149 - kGainExponent
  }

  // The average of V's signed codes.
  KITCHEN_DEVICE float code(int fragment, int r, int c) const {
    return fma(sums_[fragment][r * kLaneColumns + c], total_[r], -128.0f);
  }

 private:
  static constexpr int kLaneWords = kLaneColumns / 4;
  // Gains stay below 2^120, and with the subnormals' 2^-149 the sums have room on both sides.
  static constexpr float kGainExponent = 96, kMostAhead = 24;

  KITCHEN_DEVICE void rescale(const PerRow& top) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float next = top[r] - reference_[r] > kMostAhead ? top[r] : reference_[r];
      const float factor = fast_exp2(reference_[r] - next);
      reference_[r] = next;
      total_[r] *= factor;
#pragma unroll
      for (int i = 0; i < Channels / 16 * kLaneColumns; ++i) {
        sums_[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns] *= factor;
      }
    }
  }

  PerRow reference_, total_ = {};
  float sums_[Channels / 16][8] = {};
};

}  // namespace kitchen::attention
