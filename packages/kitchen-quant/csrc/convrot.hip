// Rowwise INT8 with the activation and the rotation folded in.
//
//   z = Rot(act(x) * (1 + modulation) + shift)     scale = max |z| / 127     codes = round(z / scale)
//
// Without a shift, the RMS norm's factor goes into the scale alone, and no code depends on a sum.
#include "activated.h"
#include "codes.h"
#include "kitchen/tile/matrix.h"
#include "rotation.h"

namespace kitchen {

namespace {

constexpr int kRun = kQuantizerRun;
using Thread = QuantizerThread;

struct RowOfCodes {
  u8* start;
  u32 panel_bytes;

  KITCHEN_DEVICE RowOfCodes(const QuantizeRowsArgs& args, u32 row) {
    const u8* const codes = reinterpret_cast<const u8*>(args.codes);
    const Matrix tiles = Matrix::tiled(codes, args.grid.rows, args.grid.width).around(row);
    start = const_cast<u8*>(args.tiled ? tiles.row(row) : codes + u64(row) * args.grid.width);
    panel_bytes = args.tiled ? tiles.panel_bytes : 64;
  }

  KITCHEN_DEVICE u8* at(u32 column) const { return start + (column / 64 * panel_bytes + column % 64); }
};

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
    if (thread.owns(columns[stripe])) store(RowOfCodes(args, thread.row).at(columns[stripe]), Chunk{});
  }
}

KITCHEN_DEVICE void write_codes(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns,
                                const QuantizerShare& z, float inverse, bool stochastic) {
  const RowOfCodes row(args, thread.row);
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
    if (thread.owns(column)) store(row.at(column), codes);
  }
}

template <class Reader>
KITCHEN_DEVICE void quantize(const QuantizeRowsArgs& args) {
  static KITCHEN_SHARED Thread::Partials maxima, sums;
  const bool normalizes = Reader::leaves_rms(args);
  const Thread early(args.grid);
  float largest = 0.0f, squares = 0.0f, inverse = 0.0f;

  early.there_and_back<Reader::kGeneral>([&](u32 step, bool gathering, bool turning,
                                             bool storing) KITCHEN_INLINE {
    QuantizerShare z = Reader::read(args, early, early.columns(step, args.group_size), squares);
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
KITCHEN_QUANTIZER(quantize_geglu, 128, NarrowReader<Activation::geglu>)
KITCHEN_QUANTIZER(quantize_gelu_tanh_led, 96, NarrowReader<Activation::gelu_tanh, false, true>)
KITCHEN_QUANTIZER(quantize_swiglu_led, 128, NarrowReader<Activation::swiglu, false, true>)
KITCHEN_QUANTIZER(quantize_normed, 96, NormReader)
KITCHEN_QUANTIZER(quantize_modulated, 80, NarrowReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_rms_norm, 80, NarrowReader<Activation::rms_norm>)
KITCHEN_QUANTIZER(quantize_rms_modulated, 96, NarrowReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_mixed_modulated, 96, MixedReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_mixed_rms_norm, 96, MixedReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_any, 128, GeneralReader)

}  // namespace kitchen
