// Rowwise INT8 with the activation and the rotation folded in.
//
//   z = Rot(act(x) * (1 + modulation))     scale = max |z| / 127     codes = round(z / scale)
//
// The RMS norm's factor is common to a row, so it goes into the scale alone, and no code depends on a sum.
#include "activations.h"
#include "codes.h"
#include "rotation.h"

namespace kitchen {

namespace {

constexpr int kRun = kQuantizerRun;
using Thread = RowThread<kRun>;

// What a kernel knows when it is compiled. The less it may have to do, the fewer registers it takes.
template <Activation Kind, bool MayModulate = false>
struct Only {
  static constexpr bool kGeneral = false, kMayModulate = MayModulate;
  static constexpr bool kGated = Kind == Activation::swiglu || Kind == Activation::situ;
  static KITCHEN_DEVICE Activation activation(const QuantizeRowsArgs&) { return Kind; }
};

// Any activation and modulation, rows of many steps, and stochastic rounding.
struct Anything {
  static constexpr bool kGeneral = true, kMayModulate = true, kGated = false;
  static KITCHEN_DEVICE Activation activation(const QuantizeRowsArgs& args) { return args.activation; }
};

// For 16-bit input: fetches both halves before any arithmetic.
KITCHEN_DEVICE Share<kRun> read_gated(Activation activation, const QuantizeRowsArgs& args, const u8* row,
                                      const Columns& columns) {
  Share<kRun> z;
  const auto read = [&](Dtype dtype) KITCHEN_INLINE {
    const u8* const right_half = row + args.grid.width * size_of(dtype);
    Prefetched<kRun> lefts, rights;
    lefts.fetch(dtype, row, columns);
    rights.fetch(dtype, right_half, columns);
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      schedule_barrier();
      const auto left = lefts.get(dtype, row, columns, stripe);
      const auto right = rights.get(dtype, right_half, columns, stripe);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        z[stripe][i] =
            settled(activation == Activation::swiglu ? swiglu(left[i], right[i]) : situ(left[i], right[i]));
      }
    }
  };
  args.x.dtype == Dtype::bf16 ? read(Dtype::bf16) : read(Dtype::f16);
  return z;
}

KITCHEN_DEVICE Share<kRun> read_activated(Activation activation, const QuantizeRowsArgs& args, const u8* row,
                                          const Columns& columns) {
  const Dtype dtype = args.x.dtype;
  Share<kRun> z = read_share<kRun>(dtype, row, columns);
  if (activation == Activation::gelu_tanh) {
#pragma unroll
    for (int i = 0; i < kStripes * kRun; ++i) {
      z[i / kRun][i % kRun] = settled(gelu_tanh(z[i / kRun][i % kRun]));
    }
  }
  const u8* const right_half = row + args.grid.width * size_of(dtype);
  if (activation == Activation::swiglu) {
    combine_with(z, dtype, right_half, columns,
                 [](float left, float right) KITCHEN_INLINE { return swiglu(left, right); });
  }
  if (activation == Activation::situ) {
    combine_with(z, dtype, right_half, columns,
                 [](float left, float right) KITCHEN_INLINE { return situ(left, right); });
  }
  return z;
}

KITCHEN_DEVICE float largest_of(const Share<kRun>& z, float largest) {
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    float of_run = 0.0f;
#pragma unroll
    for (float value : z[stripe].values) of_run = max_magnitude(of_run, value);
    largest = max_magnitude(largest, of_run);
  }
  return largest;
}

// `inverse` is NaN for a row that is not finite, whose codes are 0.
KITCHEN_DEVICE void write_codes(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns,
                                const Share<kRun>& z, float inverse, bool stochastic) {
  i8* const row = args.codes + u64(thread.row) * args.grid.width;
  const Noise noise(args.seed, thread.row);
  const u32 keep = inverse == inverse ? ~0u : 0u;
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const u32 column = rotated_column(columns.first, args.group_size) ^ stripe * kStripe;
    Packed<Packed<float, 4>, 4> steps;
#pragma unroll
    for (int i = 0; i < kRun; ++i) steps[i / 4][i % 4] = z[stripe][i] * inverse;
    if (stochastic) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        steps[i / 4][i % 4] = clamp_code(floor(steps[i / 4][i % 4] + noise(column + i)));
      }
    }
    Chunk codes;
#pragma unroll
    for (int word = 0; word < 4; ++word) codes[word] = pack_codes(steps[word]) & keep;
    if (thread.owns(column)) store(row + column, codes);
  }
}

template <class Kind>
KITCHEN_DEVICE void quantize(const QuantizeRowsArgs& args) {
  static KITCHEN_SHARED float maxima[Thread::kMostTeams], sums[Thread::kMostTeams];
  const Activation activation = Kind::activation(args);
  const bool normalizes = activation == Activation::rms_norm;
  const Thread thread(args.grid);
  const u8* const row = thread.start_of_row(args.x);
  float largest = 0.0f, squares = 0.0f, inverse = 0.0f;

  thread.there_and_back<Kind::kGeneral>([&](u32 step, bool gathering, bool turning,
                                            bool storing) KITCHEN_INLINE {
    const Columns columns = thread.columns(step, args.group_size);
    Share<kRun> z = Kind::kGated ? read_gated(activation, args, row, columns)
                                 : read_activated(activation, args, row, columns);
    if (normalizes) {
      squares += sum_of_squares(z, columns, args.grid.width);
      combine_with(z, args.weight_dtype, args.weight, columns,
                   [](float x, float weight) KITCHEN_INLINE { return x * weight; });
    }
    if (Kind::kMayModulate && args.modulation) {
      combine_with(z, args.modulation_dtype, args.modulation, columns,
                   [](float x, float scale) KITCHEN_INLINE { return x * (1.0f + scale); });
    }
    rotate(z, args.group_size);

    if (gathering) largest = largest_of(z, largest);
    if (turning) {
      thread.post(maxima, largest, MaxMagnitude{});
      if (normalizes) thread.post(sums, squares, Sum{});
      block_barrier();
      float scale = scale_for(thread.gather(maxima, MaxMagnitude{}));
      inverse = 1.0f / scale;
      if (normalizes) {
        scale = finite_or_nan(scale *
                              inverse_root_mean(thread.gather(sums, Sum{}), args.grid.true_width, args.eps));
      }
      if (thread.leads_row()) args.scales[thread.row] = scale;
    }
    if (storing) write_codes(args, thread, columns, z, inverse, Kind::kGeneral && args.seed);
  });
}

}  // namespace

// The register limits leave room for more waves; nvcc 13.0 spills nothing at them.
#define KITCHEN_QUANTIZER(name, registers, ...) \
  KITCHEN_KERNEL_UP_TO(name, kMostRowThreads, registers, QuantizeRowsArgs) { quantize<__VA_ARGS__>(args); }

KITCHEN_QUANTIZER(quantize_plain, 80, Only<Activation::none>)
KITCHEN_QUANTIZER(quantize_modulated, 96, Only<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_gelu_tanh, 80, Only<Activation::gelu_tanh>)
KITCHEN_QUANTIZER(quantize_swiglu, 128, Only<Activation::swiglu>)
KITCHEN_QUANTIZER(quantize_situ, 128, Only<Activation::situ>)
KITCHEN_QUANTIZER(quantize_rms_norm, 96, Only<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_any, 128, Anything)

}  // namespace kitchen
