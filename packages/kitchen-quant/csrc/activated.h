// The quantizer's readers. Each gives a thread's share of act(x) * (1 + modulation), by the same operations
// in the same order, and adds the squares of x to `squares` for the RMS norm, whose factor is left out.
//
// They differ in what they know when compiled: the more, the fewer registers their kernel takes.
#pragma once

#include "activations.h"
#include "rows.h"

namespace kitchen {

using QuantizerShare = Share<kQuantizerRun>;

KITCHEN_DEVICE float modulate(float x, float scale) { return x * (1.0f + scale); }

// x and every other operand have one 16-bit dtype. Each run waits packed until its turn.
template <Activation Kind, bool Modulated = false>
struct NarrowReader {
  static constexpr bool kGeneral = false;
  static KITCHEN_DEVICE Activation activation(const QuantizeRowsArgs&) { return Kind; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const u8* row,
                                            const Columns& columns, float& squares) {
    return args.x.dtype == Dtype::bf16 ? read_as(Dtype::bf16, args, row, columns, squares)
                                       : read_as(Dtype::f16, args, row, columns, squares);
  }

 private:
  static KITCHEN_DEVICE QuantizerShare read_as(Dtype dtype, const QuantizeRowsArgs& args, const u8* row,
                                               const Columns& columns, float& squares) {
    constexpr int kRun = kQuantizerRun;
    constexpr bool kGated = Kind == Activation::swiglu || Kind == Activation::situ;
    const u8* const right_half = row + args.grid.width * size_of(dtype);
    Prefetched<kRun> lefts, rights;
    lefts.fetch(dtype, row, columns);
    if constexpr (kGated) rights.fetch(dtype, right_half, columns);
    QuantizerShare z;
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      // Keeps the loads and arithmetic of later runs from moving up here, where they would wait in registers.
      schedule_barrier();
      if constexpr (!kGated && !Modulated) wave_barrier();
      const auto x = lefts.get(dtype, row, columns, stripe);
      Packed<float, kRun> other;
      if constexpr (kGated) other = rights.get(dtype, right_half, columns, stripe);
      if constexpr (Kind == Activation::rms_norm) {
        other = load_floats<kRun>(dtype, args.weight, columns.read[stripe]);
        const float of_run = settled(sum_of_squares(x));
        squares += columns[stripe] < args.grid.width ? of_run : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float value = x[i];
        if constexpr (Kind == Activation::swiglu) value = swiglu(value, other[i]);
        if constexpr (Kind == Activation::situ) value = situ(value, other[i]);
        if constexpr (Kind == Activation::rms_norm) value *= other[i];
        z[stripe][i] = settled(value);
      }
    }
    if constexpr (Modulated) {
      wave_barrier();
      combine_with(z, dtype, args.modulation, columns,
                   [](float x, float y) KITCHEN_INLINE { return modulate(x, y); });
    }
    return z;
  }
};

// Any dtypes, one operand after another.
KITCHEN_DEVICE QuantizerShare read_in_turn(Activation activation, bool modulated,
                                           const QuantizeRowsArgs& args, const u8* row,
                                           const Columns& columns, float& squares) {
  const Dtype dtype = args.x.dtype;
  QuantizerShare z = read_share<kQuantizerRun>(dtype, row, columns);
  if (activation == Activation::gelu_tanh) {
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
#pragma unroll
      for (float& value : z[stripe].values) value = settled(gelu_tanh(value));
    }
  }
  const u8* const right_half = row + args.grid.width * size_of(dtype);
  if (activation == Activation::swiglu) {
    combine_with(z, dtype, right_half, columns, [](float x, float y) KITCHEN_INLINE { return swiglu(x, y); });
  }
  if (activation == Activation::situ) {
    combine_with(z, dtype, right_half, columns, [](float x, float y) KITCHEN_INLINE { return situ(x, y); });
  }
  if (activation == Activation::rms_norm) {
    squares += sum_of_squares(z, columns, args.grid.width);
    combine_with(z, args.weight_dtype, args.weight, columns,
                 [](float x, float y) KITCHEN_INLINE { return x * y; });
  }
  if (modulated) {
    combine_with(z, args.modulation_dtype, args.modulation, columns,
                 [](float x, float y) KITCHEN_INLINE { return modulate(x, y); });
  }
  return z;
}

template <Activation Kind, bool MayModulate = false>
struct MixedReader {
  static constexpr bool kGeneral = false;
  static KITCHEN_DEVICE Activation activation(const QuantizeRowsArgs&) { return Kind; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const u8* row,
                                            const Columns& columns, float& squares) {
    return read_in_turn(Kind, MayModulate && args.modulation, args, row, columns, squares);
  }
};

// Its kernel also takes rows of many steps, and rounds stochastically.
struct GeneralReader {
  static constexpr bool kGeneral = true;
  static KITCHEN_DEVICE Activation activation(const QuantizeRowsArgs& args) { return args.activation; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const u8* row,
                                            const Columns& columns, float& squares) {
    return read_in_turn(args.activation, args.modulation, args, row, columns, squares);
  }
};

}  // namespace kitchen
