// An RMS norm over each head or over all of them, and then RoPE from tables of cosines and sines.
//
// A block takes one token. Its threads' runs lie a whole number of heads apart, so each thread reads a head's
// weights and tables once.
#include "kitchen/floats.h"
#include "rope/math.h"
#include "rope/tokens_args.h"

namespace kitchen::rope {
namespace {

using Run = Packed<float, kTokenRun>;

KITCHEN_DEVICE float sum_over_lanes(float value, u32 lanes) {
  static_for<5>([&](auto step) KITCHEN_INLINE {
    if (1u << step < lanes) value += shuffle_xor<1 << decltype(step)::value>(value);
  });
  return value;
}

KITCHEN_DEVICE float sum_over_block(float value, u32 waves) {
  static KITCHEN_SHARED float of_wave[kMostTokenThreads / kWaveSize];
  value = reduce_lanes(value, Sum{});
  if (lane_index() == 0) of_wave[wave_index()] = value;
  block_barrier();
  return reduce_lanes(u32(lane_index()) < waves ? of_wave[lane_index()] : 0.0f, Sum{});
}

struct Rotation {
  Run cos, sin;

  KITCHEN_DEVICE void read(const TokenArgs& args, i64 cos_row, i64 sin_row, u32 column) {
    cos = load_floats<kTokenRun>(args.cos.dtype, args.cos.data, cos_row + column);
    if (args.sin.data) {
      sin = load_floats<kTokenRun>(args.sin.dtype, args.sin.data, sin_row + column);
      return;
    }
#pragma unroll
    for (int i = 0; i < kTokenRun; i += 2) sin[i] = sin[i + 1] = cos[i + 1], cos[i + 1] = cos[i];
  }

  // x * cos + turned(x) * sin, where a pair (a, b) turns to (-b, a).
  KITCHEN_DEVICE Run apply(const TokenArgs& args, const Run& x, u32 channel) const {
    Run turned;
    if (args.split_half) {
      const int half = args.table_width / 2, lanes = half / kTokenRun;
      const bool first = int(channel) < half;
      const int other = (lane_index() + (first ? lanes : -lanes)) & (kWaveSize - 1);
#pragma unroll
      for (int i = 0; i < kTokenRun; ++i) {
        const float value = bit_cast<float>(shuffle(bit_cast<u32>(x[i]), other));
        turned[i] = first ? -value : value;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTokenRun; ++i) turned[i] = i % 2 ? x[i - 1] : -x[i + 1];
    }
#pragma unroll
    for (int i = 0; i < kTokenRun; ++i) {
      turned[i] = channel < args.table_width ? fma(turned[i], sin[i], x[i] * cos[i]) : x[i];
    }
    return turned;
  }
};

}  // namespace

KITCHEN_KERNEL_UP_TO(rope_tokens, kMostTokenThreads, 80, TokenArgs) {
  const u32 batch = block_x() / args.rows, row = block_x() % args.rows;
  const auto start = [&](const TokenRows& rows) { return batch * rows.batch_stride + row * rows.row_stride; };
  const u32 waves = ceil_div<u32>(args.width, kTokenRuns * kTokenRun * kWaveSize);
  const auto column = [&](int r) { return (r * waves * kWaveSize + thread_index()) * kTokenRun; };
  // A thread beyond the row reads its first run, and stores nothing.
  const auto read = [&](int r) { return column(r) < args.width ? column(r) : 0; };
  const u32 channel = column(0) & (args.head_dim - 1);

  Run x[kTokenRuns];
  with_float_dtype(args.x.dtype, [&](Dtype dtype) KITCHEN_INLINE {
#pragma unroll
    for (int r = 0; r < kTokenRuns; ++r)
      x[r] = load_floats<kTokenRun>(dtype, args.x.data, start(args.x) + read(r));
  });
  if (args.weight) {
    const bool across = args.weight_width > args.head_dim;
    float squares[kTokenRuns] = {}, total = 0;
#pragma unroll
    for (int r = 0; r < kTokenRuns; ++r) {
#pragma unroll
      for (float value : x[r].values) squares[r] = fma(value, value, squares[r]);
      total += column(r) < args.width ? squares[r] : 0.0f;
    }
    if (across) total = sum_over_block(total, waves);
    Run weight;
#pragma unroll
    for (int r = 0; r < kTokenRuns; ++r) {
      if (r == 0 || across)
        weight = load_floats<kTokenRun>(args.weight_dtype, args.weight, across ? read(r) : channel);
      const float sum = across ? total : sum_over_lanes(squares[r], args.head_dim / kTokenRun);
      const float factor = inverse_rms(sum, fast_rcp(float(args.weight_width)), args.epsilon);
#pragma unroll
      for (int i = 0; i < kTokenRun; ++i) x[r][i] = x[r][i] * factor * weight[i];
    }
  }
  Rotation rotation;
#pragma unroll
  for (int r = 0; r < kTokenRuns; ++r) {
    if (args.cos.data) {
      const bool across = args.table_width > args.head_dim;
      const u32 place = across ? read(r) : channel < args.table_width ? channel : 0;
      if (r == 0 || across) rotation.read(args, start(args.cos), start(args.sin), place);
      x[r] = rotation.apply(args, x[r], channel);
    }
    if (column(r) < args.width)
      store_floats(args.out.dtype, args.out.data, start(args.out) + column(r), x[r]);
  }
}

}  // namespace kitchen::rope
