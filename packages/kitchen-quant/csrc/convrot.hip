// Rowwise INT8 with the activation and the rotation folded in.
//
//   z = Rot(act(x) * (1 + modulation))     scale = max |z| / 127     codes = round(z / scale)
//
// The RMS norm's factor is common to a row, so it goes into the scale alone, and no code depends on a sum.
#include "activated.h"
#include "codes.h"
#include "rotation.h"

namespace kitchen {

namespace {

constexpr int kRun = kQuantizerRun;
using Thread = RowThread<kRun>;

KITCHEN_DEVICE float largest_of(const QuantizerShare& z, float largest) {
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    float of_run = 0.0f;
#pragma unroll
    for (float value : z[stripe].values) of_run = max_magnitude(of_run, value);
    largest = max_magnitude(largest, of_run);
  }
  return largest;
}

// For a row that is not finite.
KITCHEN_DEVICE void write_zeros(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns) {
#pragma unroll 1
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    if (thread.owns(columns[stripe]))
      store(args.codes + u64(thread.row) * args.grid.width + columns[stripe], Chunk{});
  }
}

KITCHEN_DEVICE void write_codes(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns,
                                const QuantizerShare& z, float inverse, bool stochastic) {
  i8* const row = args.codes + u64(thread.row) * args.grid.width;
  const Noise noise(args.seed, thread.row);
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
    for (int word = 0; word < 4; ++word) codes[word] = pack_i8(steps[word]);
    if (thread.owns(column)) store(row + column, codes);
  }
}

template <class Reader>
KITCHEN_DEVICE void quantize(const QuantizeRowsArgs& args) {
  static KITCHEN_SHARED Thread::Partials maxima, sums;
  const bool normalizes = Reader::activation(args) == Activation::rms_norm;
  const Thread early(args.grid);
  const u8* const row = early.start_of_row(args.x);
  float largest = 0.0f, squares = 0.0f, inverse = 0.0f;

  early.there_and_back<Reader::kGeneral>([&](u32 step, bool gathering, bool turning,
                                             bool storing) KITCHEN_INLINE {
    QuantizerShare z = Reader::read(args, row, early.columns(step, args.group_size), squares);
    if (normalizes && turning) early.post(sums, squares, Sum{});
    rotate(z, args.group_size);
    if (gathering) largest = largest_of(z, largest);

    const Thread thread = early.again();
    if (turning) {
      thread.post(maxima, largest, MaxMagnitude{});
      block_barrier();
      float scale = scale_for(thread.gather(maxima, MaxMagnitude{}));
      inverse = 1.0f / scale;
      if (normalizes) {
        scale = finite_or_nan(scale *
                              inverse_root_mean(thread.gather(sums, Sum{}), args.grid.true_width, args.eps));
      }
      if (thread.leads_row()) args.scales[thread.row] = scale;
    }
    if (!storing) return;
    const Columns columns = thread.columns(step);
    if (inverse == inverse) {
      write_codes(args, thread, columns, z, inverse, Reader::kGeneral && args.seed);
    } else {
      write_zeros(args, thread, columns);
    }
  });
}

}  // namespace

// The register limits leave room for more waves; for sm_90a, nvcc 13.0 spills nothing at them.
#define KITCHEN_QUANTIZER(name, registers, ...) \
  KITCHEN_KERNEL_UP_TO(name, kMostRowThreads, registers, QuantizeRowsArgs) { quantize<__VA_ARGS__>(args); }

KITCHEN_QUANTIZER(quantize_plain, 80, MixedReader<Activation::none>)
KITCHEN_QUANTIZER(quantize_gelu_tanh, 80, MixedReader<Activation::gelu_tanh>)
KITCHEN_QUANTIZER(quantize_swiglu, 128, NarrowReader<Activation::swiglu>)
KITCHEN_QUANTIZER(quantize_situ, 128, NarrowReader<Activation::situ>)
KITCHEN_QUANTIZER(quantize_modulated, 80, NarrowReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_rms_norm, 80, NarrowReader<Activation::rms_norm>)
KITCHEN_QUANTIZER(quantize_rms_modulated, 96, NarrowReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_mixed_modulated, 96, MixedReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_mixed_rms_norm, 96, MixedReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_any, 128, GeneralReader)

}  // namespace kitchen
