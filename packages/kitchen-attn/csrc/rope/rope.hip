// out = rotate(rms(x) * scale), or the rotation alone, for two operands at once. `out` may be `x`.
//
// A row is cut into slots, each of two runs of channels that rotate among themselves, and a lane writes
// just the slots that it read. A team of lanes takes a few heads of one position: a position's matrices are
// four times the size of a 16-bit row, so they are read once and kept in registers.

#include "kitchen/floats.h"
#include "rope/args.h"
#include "rope/math.h"

namespace kitchen::rope {
namespace {

struct Team {
  u32 indices[3];
  int lane;
  bool live;

  KITCHEN_DEVICE explicit Team(const Arguments& args) {
    const u32 thread = u32(block_x()) * kThreads + thread_index();
    lane = thread & ((1u << args.lanes_log2) - 1);
    indices[2] = thread >> args.lanes_log2;
    live = indices[2] < args.teams;
    indices[0] = args.groups.take(indices[2]);
    indices[1] = args.middle.take(indices[2]);
  }

  KITCHEN_DEVICE bool has_head(const Arguments& args, const Operand& operand, int h) const {
    return live && indices[0] + h * args.groups.value < u32(operand.heads);
  }

  // The row of its first head.
  KITCHEN_DEVICE u8* row(const Rows& rows) const {
    return rows.data + (indices[0] * rows.index_bytes[0] + indices[1] * rows.index_bytes[1] +
                        indices[2] * rows.index_bytes[2]);
  }
};

KITCHEN_DEVICE float team_sum(float value, u32 lanes_log2) {
  static_for<5>([&](auto step) KITCHEN_INLINE {
    if (u32(step) < lanes_log2) value += shuffle_xor<1 << decltype(step)::value>(value);
  });
  return value;
}

// The first channel of each of a slot's runs. The rotated channels and the rest are each cut in halves.
struct Slot {
  int starts[2];
  bool exists, rotated;

  KITCHEN_DEVICE Slot(const Arguments& args, int first) {
    const int rest = (args.channels + 1) / 2 - args.pairs;
    exists = first < args.pairs + rest;
    rotated = first < args.pairs;
    starts[0] = rotated ? first : first + args.pairs;
    starts[1] = starts[0] + (rotated ? args.pairs : rest);
  }
};

// One slot for each lane, in 16-byte accesses. Rows of more than 32 slots have no norm, and span grid y.
template <Dtype X>
KITCHEN_DEVICE void wide_rows(const Arguments& args) {
  constexpr int N = kWideRun;
  using Run = Packed<float, N>;
  using Raw = Packed<u32, N * size_of(X) / 4>;
  const Team team(args);
  const Slot slot(args, (block_y() * kWaveSize + team.lane) * N);
  const auto active = [&](int o, int h)
                          KITCHEN_INLINE { return slot.exists && team.has_head(args, args.operands[o], h); };
  const auto run_at = [&](u8* row, const Rows& rows, int h, int r) KITCHEN_INLINE {
    return row + h * rows.next_head_bytes + u32(slot.starts[r] * size_of(X));
  };

  // Every load is issued before the first is needed, but for scales too wide to keep in registers.
  Raw raw[2][kHeadsEach][2] = {};
  Chunk narrow_scales[2][2] = {};
#pragma unroll
  for (int o = 0; o < 2; ++o) {
    const Operand& operand = args.operands[o];
    u8* const row = team.row(operand.x);
#pragma unroll
    for (int i = 0; i < 2 * kHeadsEach; ++i) {
      if (active(o, i / 2)) raw[o][i / 2][i % 2] = load<Raw>(run_at(row, operand.x, i / 2, i % 2));
    }
    if (!operand.scale || operand.scale_dtype == Dtype::f32 || !slot.exists) continue;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      narrow_scales[o][r] = load<Chunk>(static_cast<const u16*>(operand.scale) + slot.starts[r]);
  }

  // Four matrices for each run: its own pairs if they are interleaved, else half of the slot's.
  using Matrices = Packed<Packed<float, 4>, N / 2>;
  Matrices f[2] = {};
  if (team.live && slot.rotated) {
    const u8* matrices = team.row(args.freqs);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int pair = args.split_half ? slot.starts[0] + r * N / 2 : slot.starts[r] / 2;
      f[r] = bit_cast<Matrices>(load_floats<2 * N>(args.freqs_dtype, matrices, 4 * pair));
    }
  }

  const float inverse_channels = fast_rcp(float(args.channels));
  static_for<2>([&](auto o) KITCHEN_INLINE {
    const Operand& operand = args.operands[o];
    Run scale[2] = {};
    if (operand.scale && slot.exists) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scale[r] = operand.scale_dtype == Dtype::f32
                       ? load_floats<N>(Dtype::f32, operand.scale, slot.starts[r])
                       : unpack_all<N>(operand.scale_dtype, narrow_scales[o][r]);
      }
    }
    u8* const out = team.row(operand.out);
#pragma unroll
    for (int h = 0; h < kHeadsEach; ++h) {
      Run v[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if constexpr (X == Dtype::f32) {
          v[r] = bit_cast<Run>(raw[o][h][r]);
        } else {
          v[r] = unpack_all<N>(X, raw[o][h][r]);
        }
      }
      if (operand.scale) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) squares = fma(v[i / N][i % N], v[i / N][i % N], squares);
        const float factor = inverse_rms(team_sum(squares, args.lanes_log2), inverse_channels, args.epsilon);
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) v[i / N][i % N] = v[i / N][i % N] * factor * scale[i / N][i % N];
      }
      if (slot.rotated && args.split_half) {
#pragma unroll
        for (int i = 0; i < N; ++i) rotate(v[0][i], v[1][i], f[i / 4][i % 4]);
      } else if (slot.rotated) {
#pragma unroll
        for (int i = 0; i < N; ++i) rotate(v[i / 4][i % 4 * 2], v[i / 4][i % 4 * 2 + 1], f[i / 4][i % 4]);
      }
      if (!active(o, h)) continue;
#pragma unroll
      for (int r = 0; r < 2; ++r) store_floats<N>(X, run_at(out, operand.out, h, r), 0, v[r]);
    }
  });
}

// Any width: runs of one channel, and as many slots for each lane as it takes.
KITCHEN_DEVICE void any_row(const Arguments& args, const Team& team, const Operand& operand, int h) {
  const u8* row = team.row(operand.x) + h * operand.x.next_head_bytes;
  u8* out = team.row(operand.out) + h * operand.out.next_head_bytes;
  const int slots = team.has_head(args, operand, h) ? (args.channels + 1) / 2 : 0;
  const auto for_each_slot = [&](auto body) KITCHEN_INLINE {
#pragma nounroll
    for (int index = team.lane; index < slots; index += 1 << args.lanes_log2) {
      Slot slot(args, index);
      if (slot.rotated && !args.split_half) slot.starts[0] = 2 * index, slot.starts[1] = 2 * index + 1;
      // With an odd width, the last slot has one channel, taken twice.
      const bool single = slot.starts[1] == args.channels;
      if (single) slot.starts[1] = slot.starts[0];
      body(index, slot, single, load_float(args.dtype, row, slot.starts[0]),
           load_float(args.dtype, row, slot.starts[1]));
    }
  };

  float factor = 1;
  if (operand.scale) {
    float squares = 0;
    for_each_slot([&](int, const Slot&, bool single, float a, float b)
                      KITCHEN_INLINE { squares = fma(a, a, single ? squares : fma(b, b, squares)); });
    factor = inverse_rms(team_sum(squares, args.lanes_log2), fast_rcp(float(args.channels)), args.epsilon);
  }
  for_each_slot([&](int index, const Slot& slot, bool, float a, float b) KITCHEN_INLINE {
    if (operand.scale) {
      a = a * factor * load_float(operand.scale_dtype, operand.scale, slot.starts[0]);
      b = b * factor * load_float(operand.scale_dtype, operand.scale, slot.starts[1]);
    }
    if (slot.rotated) {
      rotate(a, b, load_floats<4>(args.freqs_dtype, team.row(args.freqs), 4 * index));
    }
    store_float(args.dtype, out, slot.starts[0], a);
    store_float(args.dtype, out, slot.starts[1], b);
  });
}

}  // namespace

KITCHEN_KERNEL(rope_wide_f32, kThreads, 6, Arguments) { wide_rows<Dtype::f32>(args); }
KITCHEN_KERNEL(rope_wide_f16, kThreads, 8, Arguments) { wide_rows<Dtype::f16>(args); }
KITCHEN_KERNEL(rope_wide_bf16, kThreads, 8, Arguments) { wide_rows<Dtype::bf16>(args); }

KITCHEN_KERNEL(rope_any, kThreads, 8, Arguments) {
  const Team team(args);
  static_for<2>([&](auto o) KITCHEN_INLINE {
#pragma nounroll
    for (int h = 0; h < kHeadsEach; ++h) any_row(args, team, args.operands[o], h);
  });
}

}  // namespace kitchen::rope
