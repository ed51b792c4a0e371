// Rowwise INT8 with the activation and the rotation folded in, and its inverse.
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

enum class Activation { none, gelu_tanh, swiglu, situ, rms_norm };

template <Activation Kind>
KITCHEN_DEVICE Share<kRun> read_activated(const QuantizeRowsArgs& args, const u8* row,
                                          const Columns& columns) {
  const Dtype dtype = args.x.dtype;
  Share<kRun> z;
  if constexpr (Kind == Activation::swiglu || Kind == Activation::situ) {
    with_float_dtype(dtype, [&](Dtype known) KITCHEN_INLINE {
      const Prefetched<kRun> lefts(known, row, columns),
          rights(known, row + args.grid.width * size_of(known), columns);
#pragma unroll
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        schedule_barrier();
        const auto left = lefts[stripe], right = rights[stripe];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          z[stripe][i] =
              settled(Kind == Activation::swiglu ? swiglu(left[i], right[i]) : situ(left[i], right[i]));
        }
      }
    });
  } else {
    z = read_share<kRun>(dtype, row, columns);
    if constexpr (Kind == Activation::gelu_tanh) {
#pragma unroll
      for (int i = 0; i < kStripes * kRun; ++i)
        z[i / kRun][i % kRun] = settled(gelu_tanh(z[i / kRun][i % kRun]));
    }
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
template <bool Stochastic>
KITCHEN_DEVICE void write_codes(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns,
                                const Share<kRun>& z, float inverse) {
  i8* const row = args.codes + u64(thread.row) * args.grid.width;
  const Noise noise(args.seed, thread.row);
  const u32 keep = inverse == inverse ? ~0u : 0u;
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const u32 column = rotated_column(columns[stripe], args.group_size);
    Chunk codes;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Packed<float, 4> steps;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        steps[i] = z[stripe][4 * word + i] * inverse;
        if constexpr (Stochastic) steps[i] = clamp_code(floor(steps[i] + noise(column + 4 * word + i)));
      }
      codes[word] = pack_codes(steps) & keep;
    }
    if (thread.owns(column)) store(row + column, codes);
  }
}

template <Activation Kind, bool Stochastic = false>
KITCHEN_DEVICE void quantize(const QuantizeRowsArgs& args) {
  constexpr bool kNorm = Kind == Activation::rms_norm;
  static KITCHEN_SHARED float partials[1 + kNorm][Thread::kMostTeams];
  const Thread thread(args.grid);
  const u8* const row = thread.start_of_row(args.x);
  float largest = 0.0f, squares = 0.0f, inverse = 0.0f;

  thread.there_and_back([&](u32 step, bool gathering, bool turning, bool storing) KITCHEN_INLINE {
    const Columns columns = thread.columns(step, args.group_size);
    Share<kRun> z = read_activated<Kind>(args, row, columns);
    if constexpr (kNorm) {
#pragma unroll
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        const float of_run = settled(sum_of_squares(z[stripe]));
        squares += columns[stripe] < args.grid.width ? of_run : 0.0f;
      }
      combine_with(z, args.weight_dtype, args.weight, columns,
                   [](float x, float weight) KITCHEN_INLINE { return x * weight; });
    }
    if (!Stochastic && args.modulation) {
      combine_with(z, args.modulation_dtype, args.modulation, columns,
                   [](float x, float scale) KITCHEN_INLINE { return x * (1.0f + scale); });
    }
    rotate(z, args.group_size);

    if (gathering) largest = largest_of(z, largest);
    if (turning) {
      thread.post(partials[0], largest, MaxMagnitude{});
      if constexpr (kNorm) thread.post(partials[1], squares, Sum{});
      block_barrier();
      float scale = scale_for(thread.gather(partials[0], MaxMagnitude{}));
      inverse = 1.0f / scale;
      if constexpr (kNorm) {
        const float factor =
            inverse_root_mean(thread.gather(partials[1], Sum{}), args.grid.true_width, args.eps);
        scale = finite_or_nan(scale * factor);
      }
      if (thread.leads_row()) args.scales[thread.row] = scale;
    }
    if (storing) write_codes<Stochastic>(args, thread, columns, z, inverse);
  });
}

}  // namespace

#define KITCHEN_QUANTIZER(name, registers, ...)                                              \
  KITCHEN_KERNEL_UP_TO(quantize_rows_##name, kMostRowThreads, registers, QuantizeRowsArgs) { \
    quantize<__VA_ARGS__>(args);                                                             \
  }

KITCHEN_QUANTIZER(none, 96, Activation::none)
KITCHEN_QUANTIZER(stochastic, 128, Activation::none, true)
KITCHEN_QUANTIZER(gelu_tanh, 96, Activation::gelu_tanh)
KITCHEN_QUANTIZER(swiglu, 128, Activation::swiglu)
KITCHEN_QUANTIZER(situ, 128, Activation::situ)
KITCHEN_QUANTIZER(rms_norm, 128, Activation::rms_norm)

// out = Rot(codes) * scale. The rotation of integers is exact.
KITCHEN_KERNEL_UP_TO(dequantize_rows, kMostRowThreads, 96, DequantizeRowsArgs) {
  const Thread thread(args.grid);
  const u64 start = u64(thread.row) * args.grid.width;
  const float scale = args.scales[thread.row * args.scale_stride];
  const Columns columns = thread.columns(block_y(), args.group_size);
  Share<kRun> z;
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const auto codes = load<Chunk>(args.codes + start + columns.read[stripe]);
#pragma unroll
    for (int i = 0; i < kRun; ++i) z[stripe][i] = unpack_code(codes[i / 4], i % 4);
  }
  rotate(z, args.group_size);
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
#pragma unroll
    for (float& value : z[stripe].values) value *= scale;
    const u32 column = rotated_column(columns[stripe], args.group_size);
    if (thread.owns(column)) store_floats(args.dtype, args.out, start + column, z[stripe]);
  }
}

}  // namespace kitchen
