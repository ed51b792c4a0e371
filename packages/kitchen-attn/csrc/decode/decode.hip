// Decode attention. Reading the cache is all that counts, so it is cut into parts that fill the GPU, and each
// goes straight from memory into fp32 arithmetic. A second kernel joins the parts.
#include "common/mask.h"
#include "decode/args.h"

namespace kitchen::attention::decode {
namespace {

using Eight = Packed<float, 8>;
using Weight = Packed<float, 2>;  // the top score and the total
// How many keys a team of lanes takes at a time. As many again are in flight.
constexpr int kKeys = 4;
constexpr int kWaves = kThreads / kWaveSize;
static_assert(kRows == 4 && kWaves == kRows);

KITCHEN_DEVICE const u16* start_of(const View& view, u32 batch, u32 head, int channel) {
  return static_cast<const u16*>(view.data) + batch * view.batch_stride + head * view.head_stride + channel;
}

// A lane holds the block's rows in an order of its own: its r-th is row r ^ (lane % 4). So four neighbours
// share the rows' sums and softmax without a selection, and each does that of its first row.
KITCHEN_DEVICE float team_sum(const Four& rows, int lane_bits) {
  float own = rows[0] + shuffle_xor<1>(rows[1]) + shuffle_xor<2>(rows[2] + shuffle_xor<1>(rows[3]));
  own += shuffle_xor<4>(own);
  if (lane_bits > 3) own += shuffle_xor<8>(own);
  if (lane_bits > 4) own += shuffle_xor<16>(own);
  return own;
}

KITCHEN_DEVICE Four of_each_row(float own) {
  return {{own, shuffle_xor<1>(own), shuffle_xor<2>(own), shuffle_xor<3>(own)}};
}

// Of a team's keys from `first` to `end`, of which a lane has 8 channels.
class Average {
 public:
  Eight q[kRows], sums[kRows] = {};
  int seen[kRows];
  float top = kLowest, total = 0;

  // Key i is `first + i * stride`. With `is_whole`, every row sees all of them.
  KITCHEN_DEVICE void add(Dtype dtype, const Chunk (&k)[kKeys], const Chunk (&v)[kKeys], int first,
                          int stride, int lane_bits, bool is_whole) {
    float scores[kKeys], next = top;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const Eight key = unpack_all<8>(dtype, k[i]);
      Four products = {};
#pragma unroll
      for (int j = 0; j < 8 * kRows; ++j) products[j % 4] = fma(q[j % 4][j / 4], key[j / 4], products[j % 4]);
      const float score = team_sum(products, lane_bits);
      // A score of -inf would pass for a mask.
      scores[i] = is_whole || first + i * stride < seen[0] ? fma(score, 0.0f, score) : -kInfinity;
      next = fmax(next, scores[i]);
    }
    if (ballot(next != top)) {
      const Four factors = of_each_row(fast_exp2(top - next));
      top = next, total *= factors[0];
#pragma unroll
      for (int j = 0; j < 8 * kRows; ++j) sums[j / 8][j % 8] *= factors[j / 8];
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const Four weights = of_each_row(fast_exp2(scores[i] - top));
      const Eight value = unpack_all<8>(dtype, v[i]);
      total += weights[0];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        // No weight is small enough to hide a NaN.
        if (!is_whole && first + i * stride >= seen[r]) continue;
#pragma unroll
        for (int c = 0; c < 8; ++c) sums[r][c] = fma(weights[r], value[c], sums[r][c]);
      }
    }
  }
};

// The grid is (part, some rows of a key head, key head through the batch).
template <Dtype Type>
KITCHEN_DEVICE void attend_to_part(const Args& args) {
  const u32 batch = u32(block_z()) / args.key_heads, key_head = u32(block_z()) % args.key_heads;
  const int rows = args.heads / args.key_heads * args.steps, first_row = block_y() * kRows;
  const int team = thread_index() >> args.lane_bits, teams = kThreads >> args.lane_bits;
  const int channel = 8 * (thread_index() & ((1 << args.lane_bits) - 1)), order = thread_index() % kRows;
  const int read_channel = lesser(channel, args.channels - 8);
  const int length = lesser(greater(uniform(args.lengths[batch]), 0), args.capacity);
  const int stride = kKeys * teams, share = round_up(ceil_div(length, args.parts), stride);
  const int first = lesser(block_x() * share, length), end = lesser(first + share, length);
  const int seen_by_all = lesser(args.causal ? length - (args.steps - 1) : length, end);

  const u16* const keys = start_of(args.k, batch, key_head, read_channel);
  const u16* const values = start_of(args.v, batch, key_head, read_channel);
  struct Some {
    Chunk k[kKeys], v[kKeys];
  };
  const auto fetch = [&](Some& some, int base) KITCHEN_INLINE {
    if (base >= end) return;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const u32 key = lesser(base + i * teams + team, end - 1);
      some.k[i] = load<Chunk>(keys + key * args.k.row_stride);
      some.v[i] = load<Chunk>(values + key * args.v.row_stride);
    }
  };
  Some now = {}, next = {};
  fetch(now, first);

  Average average;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const u32 row = key_head * rows + lesser(first_row + (r ^ order), rows - 1), step = row % args.steps;
    const u16* from = start_of(args.q, batch, row / args.steps, read_channel) + step * args.q.row_stride;
    average.q[r] = unpack_all<8>(Type, load<Chunk>(from));
#pragma unroll
    for (float& value : average.q[r].values) value *= channel < args.channels ? args.scale * kLog2E : 0.0f;
    average.seen[r] = lesser(args.causal ? length - (args.steps - 1 - int(step)) : length, end);
  }

  int base = first;
  const auto take = [&](bool is_whole) KITCHEN_INLINE {
    fetch(next, base + stride);
    average.add(Type, now.k, now.v, base + team, teams, args.lane_bits, is_whole);
    now = next, base += stride;
  };
#pragma unroll 2
  while (base + stride <= seen_by_all) take(true);
#pragma unroll 1
  while (base < end) take(false);

  static KITCHEN_SHARED Eight sums[kRows][kThreads];
  static KITCHEN_SHARED Weight weights[kRows][kThreads / 8];
#pragma unroll
  for (int r = 0; r < kRows; ++r) store(&sums[r ^ order][thread_index()], average.sums[r]);
  if (channel < 8 * kRows) store(&weights[order][team], Weight{{average.top, average.total}});
  block_barrier();

  // Each wave joins the teams of one row.
  const int row = wave_index(), lane = lane_index();
  if (first_row + row >= rows) return;
  const Weight own = lane < teams ? load<Weight>(&weights[row][lane]) : Weight{{kLowest, 0}};
  const float top = reduce_lanes(own[0], Max{}), factor = fast_exp2(own[0] - top);
  Eight all = {};
#pragma unroll 4
  for (int i = 0; i < teams; ++i) {
    const Eight part = load<Eight>(&sums[row][(i << args.lane_bits) + channel / 8]);
    const float its_factor = bit_cast<float>(shuffle(bit_cast<u32>(factor), i));
#pragma unroll
    for (int c = 0; c < 8; ++c) all[c] = fma(part[c], its_factor, all[c]);
  }
  const i64 slot = (i64(block_z()) * rows + first_row + row) * args.parts + block_x();
  const float total = reduce_lanes(own[1] * factor, Sum{});
  if (8 * lane < args.channels) store(args.sums + slot * args.channels + channel, all);
  if (lane == 0) store(args.weights + 2 * slot, Weight{{top, total}});
}

}  // namespace

KITCHEN_KERNEL(decode_parts_f16, kThreads, kBlocksEach, Args) { attend_to_part<Dtype::f16>(args); }
KITCHEN_KERNEL(decode_parts_bf16, kThreads, kBlocksEach, Args) { attend_to_part<Dtype::bf16>(args); }

// The grid is (query, 32 channels). Each wave takes a quarter of the parts, with all its loads in flight.
KITCHEN_KERNEL(decode_join, kThreads, 1, Args) {
  constexpr int kEach = kMostParts / kWaves;
  const int channel = block_y() * kWaveSize + lane_index();
  const u32 query = block_x(), step = query % args.steps, head = query / args.steps;
  Weight weights[kEach];
  float sums[kEach], top = kLowest, total = 0, sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const i64 slot = i64(query) * args.parts + lesser(i * kWaves + wave_index(), args.parts - 1);
    weights[i] = load<Weight>(args.weights + 2 * slot);
    sums[i] = args.sums[slot * args.channels + lesser(channel, args.channels - 1)];
  }
#pragma unroll
  for (const Weight& weight : weights) top = fmax(top, weight[0]);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float factor = i * kWaves + wave_index() < args.parts ? fast_exp2(weights[i][0] - top) : 0;
    total = fma(weights[i][1], factor, total), sum = fma(sums[i], factor, sum);
  }

  static KITCHEN_SHARED Four quarters[kWaves][kWaveSize];
  store(&quarters[wave_index()][lane_index()], Four{{top, total, sum}});
  block_barrier();
  if (wave_index() > 0 || channel >= args.channels) return;
#pragma unroll
  for (int i = 1; i < kWaves; ++i) {
    const auto other = load<Four>(&quarters[i][lane_index()]);
    const float next = fmax(top, other[0]), ours = fast_exp2(top - next), theirs = fast_exp2(other[0] - next);
    top = next, total = fma(total, ours, other[1] * theirs), sum = fma(sum, ours, other[2] * theirs);
  }
  const i64 row = (i64(head / args.heads) * args.steps + step) * args.heads + head % args.heads;
  store_float(args.q.dtype, args.out, row * args.channels + channel, total == 0 ? 0 : sum / total);
  if (channel == 0) args.lse[query] = (top + fast_log2(total)) * (1 / kLog2E);
}

}  // namespace kitchen::attention::decode
