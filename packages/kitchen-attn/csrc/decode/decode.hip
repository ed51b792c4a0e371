// Decode attention. Reading the cache is all that counts, so it is cut into parts that fill the GPU, and each
// goes straight from memory into fp32 arithmetic. A second kernel joins the parts.
#include "common/mask.h"
#include "decode/args.h"

namespace kitchen::attention::decode {
namespace {

using Eight = Packed<float, 8>;
// How many keys a team of lanes has in flight.
constexpr int kAhead = 4;

// One row's average so far, of which a lane has 8 channels.
struct Running {
  Eight sums = {};
  float top = kLowest, total = 0;
};

KITCHEN_DEVICE float team_sum(float value, int lane_bits) {
  value = reduce_lanes<8>(value, Sum{});
  if (lane_bits > 3) value += shuffle_xor<8>(value);
  if (lane_bits > 4) value += shuffle_xor<16>(value);
  return value;
}

KITCHEN_DEVICE const u16* start_of(const View& view, u32 batch, u32 head, int channel) {
  return static_cast<const u16*>(view.data) + batch * view.batch_stride + head * view.head_stride + channel;
}

// Joins averages whose (top, total) and sum are given by index.
template <class Weight, class Value>
KITCHEN_DEVICE Packed<float, 4> joined(int count, Weight weight, Value value) {
  float top = kLowest, total = 0, sum = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) top = fmax(top, weight(i)[0]);
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float factor = fast_exp2(weight(i)[0] - top);
    total = fma(weight(i)[1], factor, total), sum = fma(value(i), factor, sum);
  }
  return {{top, total, sum}};
}

}  // namespace

// The grid is (part, some rows of a key head, key head through the batch).
KITCHEN_KERNEL(decode_parts, kThreads, 2, Args) {
  const u32 batch = u32(block_z()) / args.key_heads, key_head = u32(block_z()) % args.key_heads;
  const int rows = args.heads / args.key_heads * args.steps, first_row = block_y() * kRows;
  const int team = thread_index() >> args.lane_bits, teams = kThreads >> args.lane_bits;
  const int channel = 8 * (thread_index() & ((1 << args.lane_bits) - 1));
  const int read_channel = lesser(channel, args.channels - 8);
  const int length = lesser(greater(uniform(args.lengths[batch]), 0), args.capacity);
  const int share = round_up(ceil_div(length, args.parts), kAhead * teams);
  const int first = lesser(block_x() * share, length), end = lesser(first + share, length);

  Eight q[kRows];
  int seen[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const u32 row = key_head * rows + lesser(first_row + r, rows - 1), step = row % args.steps;
    const u16* from = start_of(args.q, batch, row / args.steps, read_channel) + step * args.q.row_stride;
    q[r] = unpack_all<8>(args.q.dtype, load<Chunk>(from));
#pragma unroll
    for (float& value : q[r].values) value *= channel < args.channels ? args.scale * kLog2E : 0.0f;
    seen[r] = lesser(args.causal ? length - (args.steps - 1 - int(step)) : length, end);
  }

  const u16 *const keys = start_of(args.k, batch, key_head, read_channel), *const values = start_of(
                                                                               args.v, batch, key_head,
                                                                               read_channel);
  Running running[kRows];
#pragma unroll 1
  for (int base = first; base < end; base += kAhead * teams) {
    Chunk k[kAhead], v[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const u32 key = lesser(base + i * teams + team, end - 1);
      k[i] = load<Chunk>(keys + key * args.k.row_stride),
      v[i] = load<Chunk>(values + key * args.v.row_stride);
    }
    float weights[kRows][kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const Eight key = unpack_all<8>(args.q.dtype, k[i]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float score = 0;
#pragma unroll
        for (int c = 0; c < 8; ++c) score = fma(q[r][c], key[c], score);
        score = team_sum(score, args.lane_bits);
        // A score of -inf would pass for a mask.
        weights[r][i] = base + i * teams + team < seen[r] ? fma(score, 0.0f, score) : -kInfinity;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Running& own = running[r];
      const float top =
          fmax(fmax(own.top, fmax(weights[r][0], weights[r][1])), fmax(weights[r][2], weights[r][3]));
      const float factor = fast_exp2(own.top - top);
      own.top = top, own.total *= factor;
#pragma unroll
      for (float& sum : own.sums.values) sum *= factor;
#pragma unroll
      for (float& weight : weights[r]) weight = fast_exp2(weight - top), own.total += weight;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const Eight value = unpack_all<8>(args.q.dtype, v[i]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        // No weight is small enough to hide a NaN.
        if (base + i * teams + team >= seen[r]) continue;
#pragma unroll
        for (int c = 0; c < 8; ++c) running[r].sums[c] = fma(weights[r][i], value[c], running[r].sums[c]);
      }
    }
  }

  static KITCHEN_SHARED Eight sums[kRows][kThreads];
  static KITCHEN_SHARED Packed<float, 2> totals[kRows][kThreads / 8];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    store(&sums[r][thread_index()], running[r].sums);
    if (channel == 0) store(&totals[r][team], Packed<float, 2>{{running[r].top, running[r].total}});
  }
  block_barrier();
#pragma unroll 1
  for (int r = 0; r < lesser(kRows, rows - first_row); ++r) {
    const i64 slot = (i64(block_z()) * rows + first_row + r) * args.parts + block_x();
#pragma unroll 1
    for (int c = thread_index(); c < args.channels; c += kThreads) {
      const auto all = joined(
          teams, [&](int i) KITCHEN_INLINE { return load<Packed<float, 2>>(&totals[r][i]); },
          [&](int i) KITCHEN_INLINE { return sums[r][(i << args.lane_bits) + c / 8][c % 8]; });
      args.sums[slot * args.channels + c] = all[2];
      if (c == 0) store(args.weights + 2 * slot, Packed<float, 2>{{all[0], all[1]}});
    }
  }
}

// The grid is (query, stretch of channels).
KITCHEN_KERNEL(decode_join, kThreads, 1, Args) {
  const int channel = block_y() * kThreads + thread_index();
  if (channel >= args.channels) return;
  const u32 query = block_x(), step = query % args.steps, head = query / args.steps;
  const i64 first = i64(query) * args.parts;
  const auto all = joined(
      args.parts,
      [&](int i) KITCHEN_INLINE { return load<Packed<float, 2>>(args.weights + 2 * (first + i)); },
      [&](int i) KITCHEN_INLINE { return args.sums[(first + i) * args.channels + channel]; });
  const i64 row = (i64(head / args.heads) * args.steps + step) * args.heads + head % args.heads;
  store_float(args.q.dtype, args.out, row * args.channels + channel, all[1] == 0 ? 0 : all[2] / all[1]);
  if (channel == 0) args.lse[query] = (all[0] + fast_log2(all[1])) * (1 / kLog2E);
}

}  // namespace kitchen::attention::decode
