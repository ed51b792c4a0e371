// out = rotate(rms(x) * scale), or the rotation alone, for two operands at once. `out` may be `x`.
//
// A row is cut into slots, each of two runs of channels that rotate among themselves, and a lane writes
// just the slots that it read. A team of lanes takes a few heads of one position: a position's matrices are
// four times the size of a 16-bit row, so they are read once and kept in registers.

#include "kitchen/floats.h"
#include "rope_args.h"
#include "rope_math.h"

namespace kitchen::rope {
namespace {

struct Team {
  u32 position[3];
  u32 group;
  int lane;
  bool live;

  KITCHEN_DEVICE explicit Team(const Arguments& args) {
    const u32 thread = u32(block_x()) * kThreads + thread_index();
    lane = thread & ((1u << args.lanes_log2) - 1);
    u32 rest = thread >> args.lanes_log2;
    const auto take = [&](u32 extent) KITCHEN_INLINE {
      if (extent == 1) return 0u;
      const u32 index = rest % extent;
      rest /= extent;
      return index;
    };
    group = take(args.groups);
    position[2] = take(args.extents[2]);
    position[1] = take(args.extents[1]);
    position[0] = rest;
    live = rest < args.extents[0];
  }

  KITCHEN_DEVICE i64 offset(const Strides& strides, u32 head = 0) const {
    return position[0] * strides.position[0] + position[1] * strides.position[1] +
           position[2] * strides.position[2] + head * strides.head;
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
  const auto active = [&](int o, int h) KITCHEN_INLINE {
    return team.live && slot.exists && team.group + h * args.groups < args.operands[o].heads;
  };

  Raw raw[2][kHeadsEach][2] = {};
#pragma unroll
  for (int o = 0; o < 2; ++o) {
#pragma unroll
    for (int h = 0; h < kHeadsEach; ++h) {
      if (!active(o, h)) continue;
      const Operand& operand = args.operands[o];
      const i64 row = team.offset(operand.x_strides, team.group + h * args.groups);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        raw[o][h][r] = load<Raw>(static_cast<const u8*>(operand.x) + (row + slot.starts[r]) * size_of(X));
      }
    }
  }

  // Four matrices for each run: its own pairs if they are interleaved, else half of the slot's.
  using Matrices = Packed<Packed<float, 4>, N / 2>;
  Matrices f[2] = {};
  if (team.live && slot.rotated) {
    const i64 base = team.offset(args.freqs_strides);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int pair = args.split_half ? slot.starts[0] + r * N / 2 : slot.starts[r] / 2;
      f[r] = bit_cast<Matrices>(load_floats<2 * N>(args.freqs_dtype, args.freqs, base + 4 * pair));
    }
  }

  const float inverse_channels = fast_rcp(float(args.channels));
  static_for<2>([&](auto o) KITCHEN_INLINE {
    const Operand& operand = args.operands[o];
    Run scale[2] = {};
    if (operand.scale && slot.exists) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scale[r] = load_floats<N>(operand.scale_dtype, operand.scale, slot.starts[r]);
    }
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
      const i64 row = team.offset(operand.out_strides, team.group + h * args.groups);
#pragma unroll
      for (int r = 0; r < 2; ++r) store_floats<N>(X, operand.out, row + slot.starts[r], v[r]);
    }
  });
}

// Any width: runs of one channel, and as many slots for each lane as it takes.
KITCHEN_DEVICE void any_row(const Arguments& args, const Team& team, const Operand& operand, u32 head) {
  const i64 row = team.offset(operand.x_strides, head), out_row = team.offset(operand.out_strides, head);
  const int slots = team.live && head < operand.heads ? (args.channels + 1) / 2 : 0;
  const auto for_each_slot = [&](auto body) KITCHEN_INLINE {
#pragma nounroll
    for (int index = team.lane; index < slots; index += 1 << args.lanes_log2) {
      Slot slot(args, index);
      if (slot.rotated && !args.split_half) slot.starts[0] = 2 * index, slot.starts[1] = 2 * index + 1;
      // With an odd width, the last slot has one channel, taken twice.
      const bool single = slot.starts[1] == args.channels;
      if (single) slot.starts[1] = slot.starts[0];
      body(index, slot, single, load_float(args.dtype, operand.x, row + slot.starts[0]),
           load_float(args.dtype, operand.x, row + slot.starts[1]));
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
      rotate(a, b, load_floats<4>(args.freqs_dtype, args.freqs, team.offset(args.freqs_strides) + 4 * index));
    }
    store_float(args.dtype, operand.out, out_row + slot.starts[0], a);
    store_float(args.dtype, operand.out, out_row + slot.starts[1], b);
  });
}

}  // namespace

KITCHEN_KERNEL(rope_wide_f32, kThreads, 3, Arguments) { wide_rows<Dtype::f32>(args); }
KITCHEN_KERNEL(rope_wide_f16, kThreads, 4, Arguments) { wide_rows<Dtype::f16>(args); }
KITCHEN_KERNEL(rope_wide_bf16, kThreads, 4, Arguments) { wide_rows<Dtype::bf16>(args); }

KITCHEN_KERNEL(rope_any, kThreads, 4, Arguments) {
  const Team team(args);
  static_for<2>([&](auto o) KITCHEN_INLINE {
#pragma nounroll
    for (int h = 0; h < kHeadsEach; ++h) any_row(args, team, args.operands[o], team.group + h * args.groups);
  });
}

}  // namespace kitchen::rope
