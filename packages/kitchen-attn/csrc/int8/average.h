// The running average of V for a wave's 16 query rows. softmax.h describes the sums that it takes.
//
// Gains are relative to a reference that follows the running maximum only when that is far ahead, so the
// output is hardly ever rescaled.
#pragma once

#include "int8/softmax.h"

namespace kitchen::attention {

// A step's gain for each row, twice: RDNA issues two fmas at once only if they read different registers.
struct Gain {
  PerRow copies[2];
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
  KITCHEN_DEVICE Gain admit(const Weights<Tiles>& weights) {
    bool ahead = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) ahead |= weights.top[r] - reference_[r] > kMostAhead;
    if (__builtin_expect(ballot(ahead) != 0, 0)) rescale(weights.top);
    Gain gain;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 sum = 0;
#pragma unroll
      for (int i = 0; i < Tiles * kFragments * kLaneWords; ++i) {
        sum = add_bytes(weights.bytes[i / kLaneWords][r * kLaneWords + i % kLaneWords], sum);
      }
      gain.copies[0][r] = fast_exp2(weights.top[r] - reference_[r] + kGainExponent);
      gain.copies[1][r] = settled(gain.copies[0][r]);
      rounded_[r] = fma(bit_cast<float>(sum), gain.copies[0][r], rounded_[r]);
      total_[r] = fma(weights.unrounded[r], gain.copies[1][r], total_[r]);
    }
    return gain;
  }

  KITCHEN_DEVICE void add(int fragment, const IntegerSums& sums, const Gain& gain) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums_[fragment][i] =
          fma(bit_cast<float>(sums[i]), gain.copies[i % 2][i / kLaneColumns], sums_[fragment][i]);
    }
  }

  // After the last step: turns the sums into values. The head has `dim` channels, and ours start at `first`.
  KITCHEN_DEVICE void finish(const Statistics& statistics, i64 head, int dim, int first) {
    const u32* sums = statistics.value_sums + head * (dim + 4);
    const float* scale = statistics.value_scale + head * 2 * dim;
    const float per_key = fast_rcp(greater(sums[dim], 1u));
    PerRow inverse, lost;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float total = Mma::reduce_row(total_[r], Sum()) * 0x1p-100f * (0x1p-49f / kByteUnit);
      inverse[r] = total == 0 ? 0 : 1 / total;
      lost[r] = (total - Mma::reduce_row(rounded_[r], Sum())) * inverse[r] * per_key;
      total_[r] = total * (0x1p73f / 255);  // 73 = 149 - kGainExponent
    }
    for_each_run(first, [&](float* run, int r, u32 channel) KITCHEN_INLINE {
      const Columns middle = load<Columns>(scale + channel), step = load<Columns>(scale + dim + channel);
      const auto bytes = load<Packed<u32, kLaneColumns>>(sums + channel);
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c)
        run[c] = fma(fma(run[c], inverse[r], fma(lost[r], float(bytes[c]), -128.0f)), step[c], middle[c]);
    });
  }

  // After finish(): one more key, whose value is in bf16.
  KITCHEN_DEVICE void join(const PerRow& scores, const u16* value, int first) {
    PerRow kept, share;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float top = fmax(reference_[r], scores[r]);
      const float before = total_[r] * fast_exp2(reference_[r] - top), own = fast_exp2(scores[r] - top);
      reference_[r] = top, total_[r] = before + own;
      const float inverse = total_[r] == 0 ? 0 : fast_rcp(total_[r]);
      kept[r] = before * inverse, share[r] = own * inverse;
    }
    for_each_run(first, [&](float* run, int r, u32 channel) KITCHEN_INLINE {
      const Columns own = load_floats<kLaneColumns>(Dtype::bf16, value, channel);
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) run[c] = fma(own[c], share[r], run[c] * kept[r]);
    });
  }

  // After finish(): log2 of a row's total weight, and its average.
  KITCHEN_DEVICE float weight(int r) const { return reference_[r] + fast_log2(total_[r]); }
  KITCHEN_DEVICE float value(int fragment, int r, int c) const {
    return sums_[fragment][r * kLaneColumns + c];
  }

 private:
  static constexpr int kLaneWords = kLaneColumns / 4;
  // Gains stay below 2^100. That leaves room above the total, and below the sums with their 2^-149.
  static constexpr float kGainExponent = 76, kMostAhead = 24;

  // What round_to_bytes() makes a 1.
  static constexpr float kByteUnit = kLog2ByteUnit == -24 ? 0x1p-24f : 1.0f / 65535;

  // Calls body(run, r, channel) on each run of a row's neighbouring channels.
  template <class Body>
  KITCHEN_DEVICE void for_each_run(int first, Body body) {
    const u32 own = first + opaque(Mma::first_column());
#pragma unroll
    for (int i = 0; i < Channels / 16 * kLaneRows; ++i) {
      if (i % 2 == 0) schedule_barrier();
      float* const run = sums_[i / kLaneRows] + i % kLaneRows * kLaneColumns;
      body(run, i % kLaneRows, own + i / kLaneRows * 16);
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) run[c] = settled(run[c]);
    }
  }

  KITCHEN_DEVICE void rescale(const PerRow& top) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float next = top[r] - reference_[r] > kMostAhead ? top[r] : reference_[r];
      const float factor = fast_exp2(reference_[r] - next);
      reference_[r] = next;
      total_[r] *= factor, rounded_[r] *= factor;
#pragma unroll
      for (int i = 0; i < Channels / 16 * kLaneColumns; ++i) {
        sums_[i / kLaneColumns][r * kLaneColumns + i % kLaneColumns] *= factor;
      }
    }
  }

  PerRow reference_, total_ = {}, rounded_ = {};
  float sums_[Channels / 16][8] = {};
};

}  // namespace kitchen::attention
