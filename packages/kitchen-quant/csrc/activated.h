// The quantizer's readers. Each gives a thread's share of act(x) * (1 + modulation), by the same operations
// in the same order, and adds the squares of x to `squares` for the RMS norm, whose factor is left out.
//
// They differ in what they know when compiled: the more, the fewer registers their kernel takes.
#pragma once

#include "activations.h"
#include "rows.h"

namespace kitchen {

using QuantizerShare = Share<kQuantizerRun>;
using QuantizerThread = RowThread<kQuantizerRun>;

KITCHEN_DEVICE float modulate(float x, float scale) { return x * (1.0f + scale); }

KITCHEN_DEVICE constexpr bool is_gated(Activation kind) {
  return kind == Activation::swiglu || kind == Activation::situ || kind == Activation::geglu;
}

KITCHEN_DEVICE float activate(Activation kind, float x, float partner) {
  if (kind == Activation::gelu_tanh) return gelu_tanh(x);
  if (kind == Activation::swiglu) return swiglu(x, partner);
  if (kind == Activation::situ) return situ(x, partner);
  return kind == Activation::geglu ? geglu(x, partner) : x;
}

// Where a thread's segment comes from. Each pointer stands for column 0 of the result.
struct Segment {
  const u8 *x, *partner;
  bool is_lead;

  KITCHEN_DEVICE Segment(const QuantizeRowsArgs& args, const QuantizerThread& thread, const Columns& columns,
                         bool may_be_lead)
      : is_lead(may_be_lead && columns.read[0] < args.lead_width) {
    const u32 before = may_be_lead ? args.lead_width * size_of(args.x.dtype) : 0;
    x = is_lead ? thread.start_of_row(args.lead) : thread.start_of_row(args.x) - before;
    partner = is_lead ? x : thread.start_of_row(args.partner) - before;
  }
};

// x and every other operand have one 16-bit dtype, and all rows share the modulation. Each run waits packed
// until its turn.
template <Activation Kind, bool Modulated = false, bool Led = false>
struct NarrowReader {
  static constexpr bool kGeneral = false;
  static KITCHEN_DEVICE bool leaves_rms(const QuantizeRowsArgs&) { return Kind == Activation::rms_norm; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const QuantizerThread& thread,
                                            const Columns& columns, float& squares) {
    const Segment segment(args, thread, columns, Led);
    return args.x.dtype == Dtype::bf16 ? read_as(Dtype::bf16, args, segment, columns, squares)
                                       : read_as(Dtype::f16, args, segment, columns, squares);
  }

 private:
  static KITCHEN_DEVICE QuantizerShare read_as(Dtype dtype, const QuantizeRowsArgs& args,
                                               const Segment& segment, const Columns& columns,
                                               float& squares) {
    constexpr int kRun = kQuantizerRun;
    constexpr bool kGated = is_gated(Kind);
    Prefetched<kRun> lefts, rights;
    lefts.fetch(dtype, segment.x, columns);
    if constexpr (kGated) rights.fetch(dtype, segment.partner, columns);
    QuantizerShare z;
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      // Keeps the loads and arithmetic of later runs from moving up here, where they would wait in registers.
      schedule_barrier();
      if constexpr (!kGated && !Modulated) wave_barrier();
      const auto x = lefts.get(dtype, segment.x, columns, stripe);
      Packed<float, kRun> other = {};
      if constexpr (kGated) other = rights.get(dtype, segment.partner, columns, stripe);
      if constexpr (Kind == Activation::rms_norm) {
        other = load_floats<kRun>(dtype, args.weight, columns.read[stripe]);
        const float of_run = settled(sum_of_squares(x));
        squares += columns[stripe] < args.grid.width ? of_run : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float value = Kind == Activation::rms_norm ? x[i] * other[i] : activate(Kind, x[i], other[i]);
        z[stripe][i] = settled(segment.is_lead ? x[i] : value);
      }
    }
    if constexpr (Modulated) {
      wave_barrier();
      combine_with(z, dtype, args.modulation.data, columns,
                   [](float x, float y) KITCHEN_INLINE { return modulate(x, y); });
    }
    return z;
  }
};

KITCHEN_DEVICE void apply_weight(QuantizerShare& z, const QuantizeRowsArgs& args, const Columns& columns) {
  combine_with(z, args.weight_dtype, args.weight, columns,
               [](float x, float y) KITCHEN_INLINE { return x * y; });
}

KITCHEN_DEVICE void apply_modulation(QuantizerShare& z, const QuantizeRowsArgs& args,
                                     const QuantizerThread& thread, const Columns& columns) {
  combine_with(z, args.modulation.dtype, thread.start_of_row(args.modulation), columns,
               [](float x, float y) KITCHEN_INLINE { return modulate(x, y); });
}

// Any dtypes, one operand after another.
KITCHEN_DEVICE QuantizerShare read_in_turn(Activation activation, bool modulated, bool led,
                                           const QuantizeRowsArgs& args, const QuantizerThread& thread,
                                           const Columns& columns, float& squares) {
  const Dtype dtype = args.x.dtype;
  const Segment segment(args, thread, columns, led);
  QuantizerShare z = read_share<kQuantizerRun>(dtype, segment.x, columns);
  if (activation == Activation::gelu_tanh && !segment.is_lead) {
    for_each_value(z, [](float& value, int, int) KITCHEN_INLINE { value = settled(gelu_tanh(value)); });
  }
  static_for<int(Activation::layer_norm)>([&](auto code) KITCHEN_INLINE {
    constexpr auto kKind = Activation(decltype(code)::value);
    if constexpr (is_gated(kKind)) {
      if (activation != kKind || segment.is_lead) return;
      combine_with(z, dtype, segment.partner, columns,
                   [](float x, float y) KITCHEN_INLINE { return activate(kKind, x, y); });
    }
  });
  if (activation == Activation::rms_norm) {
    squares += sum_of_squares(z, columns, args.grid.width);
    apply_weight(z, args, columns);
  }
  if (modulated) apply_modulation(z, args, thread, columns);
  return z;
}

template <Activation Kind, bool MayModulate = false>
struct MixedReader {
  static constexpr bool kGeneral = false;
  static KITCHEN_DEVICE bool leaves_rms(const QuantizeRowsArgs&) { return Kind == Activation::rms_norm; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const QuantizerThread& thread,
                                            const Columns& columns, float& squares) {
    return read_in_turn(Kind, MayModulate && args.modulation.data, false, args, thread, columns, squares);
  }
};

// Its kernel also takes rows of many steps, and rounds stochastically.
struct GeneralReader {
  static constexpr bool kGeneral = true;
  static KITCHEN_DEVICE bool leaves_rms(const QuantizeRowsArgs& args) {
    return args.activation == Activation::rms_norm;
  }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const QuantizerThread& thread,
                                            const Columns& columns, float& squares) {
    return read_in_turn(args.activation, args.modulation.data, true, args, thread, columns, squares);
  }
};

// norm(x) * weight * (1 + modulation) + shift. The shift needs the norm's factor at once.
struct NormReader {
  static constexpr bool kGeneral = false;
  static KITCHEN_DEVICE bool leaves_rms(const QuantizeRowsArgs&) { return false; }

  static KITCHEN_DEVICE QuantizerShare read(const QuantizeRowsArgs& args, const QuantizerThread& thread,
                                            const Columns& columns, float&) {
    static KITCHEN_SHARED QuantizerThread::Partials partials[2];
    const auto total = [&](int which, float own) KITCHEN_INLINE {
      thread.post(partials[which], own, Sum{});
      block_barrier();
      return thread.gather(partials[which], Sum{});
    };
    const RowGrid& grid = args.grid;
    QuantizerShare z = read_share<kQuantizerRun>(args.x.dtype, thread.start_of_row(args.x), columns);
    if (args.activation == Activation::layer_norm) {
      const float mean = total(0, sum_of(z, columns, grid.width)) / float(grid.true_width);
      for_each_value(z, [&](float& value, int, int) KITCHEN_INLINE { value -= mean; });
      if (grid.true_width < grid.width) {
        for_each_value(z, [&](float& value, int stripe, int i) KITCHEN_INLINE {
          value = columns.read[stripe] + i < grid.true_width ? value : 0.0f;
        });
      }
    }
    const float inverse =
        inverse_root_mean(total(1, sum_of_squares(z, columns, grid.width)), grid.true_width, args.eps);
    for_each_value(z, [&](float& value, int, int) KITCHEN_INLINE { value *= inverse; });
    if (args.weight) apply_weight(z, args, columns);
    if (args.modulation.data) apply_modulation(z, args, thread, columns);
    if (args.shift.data) combine_with(z, args.shift.dtype, thread.start_of_row(args.shift), columns, Sum{});
    return z;
  }
};

}  // namespace kitchen
