// Work on whole rows, which stay in registers while a statistic is taken over them.
//
// A row is cut into segments of 256 elements, and a segment into 4 stripes of 64. A team of 64 / Run
// neighbouring lanes holds a segment: each member has the same run of every stripe. A block's teams are dealt
// out to its rows, so a wave may span two rows. A row with more segments than teams takes several steps.
//
// No load is predicated. A thread beyond the end of its row, or beyond the last row, reads a copy of
// something valid, and stores nothing.
#pragma once

#include "arguments.h"
#include "kitchen/floats.h"

namespace kitchen {

constexpr int kStripes = 4;
constexpr int kStripe = kSegment / kStripes;

// A thread's part of a segment.
template <int Run>
using Share = Packed<Packed<float, Run>, kStripes>;

// Where the runs of a Share lie in their row.
struct Columns {
  u32 first;
  u32 read[kStripes];

  KITCHEN_DEVICE u32 operator[](int stripe) const { return first + stripe * kStripe; }
};

template <int Run>
struct RowThread {
  static constexpr int kTeamLanes = kStripe / Run;
  // One value from each team, in quads. A row's last quad is filled with zeros.
  using Partials = Packed<float, 4>[kMostRowThreads / kTeamLanes];

  const RowGrid& grid;
  u32 member;
  u32 team;  // among those of its row
  u32 slot;  // of its row, among those of the block
  u32 row;
  bool has_row;

  KITCHEN_DEVICE explicit RowThread(const RowGrid& grid, u32 thread = thread_index())
      : grid(grid), member(thread % kTeamLanes) {
    const u32 team_of_block = thread / kTeamLanes;
    const u32 block_row = block_x() * grid.rows_per_block;
    const u32 last_slot = lesser(grid.rows_per_block, grid.rows - block_row) - 1;
    slot = lesser(team_of_block * grid.team_reciprocal >> 16, last_slot);
    team = team_of_block - slot * grid.teams_per_row;
    has_row = team < grid.teams_per_row;
    row = block_row + slot;
  }

  // The same, worked out anew, so that it need not have been kept in registers.
  KITCHEN_DEVICE RowThread again() const {
    return RowThread(grid, bit_cast<u32>(settled(bit_cast<float>(thread_index()))));
  }

  KITCHEN_DEVICE bool leads_row() const { return team == 0 && member == 0; }
  KITCHEN_DEVICE bool owns(u32 column) const { return has_row && column < grid.width; }

  // Beyond the row's end, the copy is of its first group: it rotates alike, and cannot raise the maximum.
  KITCHEN_DEVICE Columns columns(u32 step, u32 group_size = 1) const {
    Columns columns = {(step * grid.teams_per_row + team) * kSegment + member * Run};
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      columns.read[stripe] =
          columns[stripe] < grid.width ? columns[stripe] : columns[stripe] & (group_size - 1);
    }
    return columns;
  }

  KITCHEN_DEVICE const u8* start_of_row(const RowOperand& operand) const {
    if (operand.inner_rows == 0) return operand.data + row * operand.inner_bytes;
    const u32 outer = row / operand.inner_rows;
    return operand.data + outer * operand.outer_bytes +
           (row - outer * operand.inner_rows) * operand.inner_bytes;
  }

  // A reduction over the row is post(), a block_barrier(), then gather(). Zero must change nothing in it.
  template <class Combine>
  KITCHEN_DEVICE void post(Partials& partials, float value, Combine combine) const {
    value = reduce_lanes<kTeamLanes>(value, combine);
    const u32 place = team % 4 + member;
    if (has_row && (member == 0 || (team == grid.teams_per_row - 1 && place < 4))) {
      partials[slot * quads() + team / 4][place] = member == 0 ? value : 0.0f;
    }
  }

  // The order depends on teams_per_row alone, and so on nothing but the row's width.
  template <class Combine>
  KITCHEN_DEVICE float gather(const Partials& partials, Combine combine) const {
    float total = 0.0f;
#pragma unroll 1
    for (u32 i = member; i < quads(); i += kTeamLanes) {
      const auto quad = load<Packed<float, 4>>(partials + slot * quads() + i);
      total = combine(total, combine(combine(quad[0], quad[1]), combine(quad[2], quad[3])));
    }
    return reduce_lanes<kTeamLanes>(total, combine);
  }

  KITCHEN_DEVICE u32 quads() const { return ceil_div(grid.teams_per_row, 4u); }

  // Calls body(step, gathering, turning, storing) over the steps and back again. `turning` marks the last
  // step, which is visited once: so a row of one step is read once, and a wider one rereads the freshest
  // first. Kernels for one step alone need fewer registers, and were up to 16% faster on an H100.
  template <bool ManySteps, class Body>
  KITCHEN_DEVICE void there_and_back(Body body) const {
    if constexpr (ManySteps) {
      const u32 last = grid.steps - 1;
#pragma unroll 1
      for (u32 visit = 0; visit <= 2 * last; ++visit) {
        body(lesser(visit, 2 * last - visit), visit <= last, visit == last, visit >= last);
      }
    } else {
      body(0, true, true, true);
    }
  }
};

template <int Run>
KITCHEN_DEVICE Share<Run> read_share(Dtype dtype, const u8* row, const Columns& columns) {
  Share<Run> share;
  // The dtype is settled first, so that the loads overlap.
  with_float_dtype(dtype, [&](Dtype known) KITCHEN_INLINE {
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      share[stripe] = load_floats<Run>(known, row, columns.read[stripe]);
    }
  });
  return share;
}

// share[...] = combine(share[...], the operand's element in that column). It loads 8 elements at a time, to
// spare registers, so it suits operands that sit in the cache.
template <int Run, class Combine>
KITCHEN_DEVICE void combine_with(Share<Run>& share, Dtype dtype, const u8* row, const Columns& columns,
                                 Combine combine) {
#pragma unroll
  for (int part = 0; part < kStripes * Run; part += 8) {
    const int stripe = part / Run, first = part % Run;
    const auto values = load_floats<8>(dtype, row, i64(columns.read[stripe]) + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      share[stripe][first + i] = settled(combine(share[stripe][first + i], values[i]));
    }
  }
}

// Runs that are needed later. 16-bit ones are loaded by fetch() and wait packed. fp32 ones would take too
// many registers, and are loaded by get().
template <int Run>
class Prefetched {
 public:
  KITCHEN_DEVICE void fetch(Dtype dtype, const u8* row, const Columns& columns) {
    if (dtype == Dtype::f32) return;
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      pairs_[stripe] = load<Packed<u32, Run / 2>>(row + columns.read[stripe] * 2);
    }
  }

  KITCHEN_DEVICE Packed<float, Run> get(Dtype dtype, const u8* row, const Columns& columns,
                                        int stripe) const {
    if (dtype == Dtype::f32) return load_floats<Run>(Dtype::f32, row, columns.read[stripe]);
    return unpack_all<Run>(dtype, pairs_[stripe]);
  }

 private:
  Packed<u32, Run / 2> pairs_[kStripes];
};

// Calls body(value, stripe, index in the run).
template <int Run, class Body>
KITCHEN_DEVICE void for_each_value(Share<Run>& share, Body body) {
#pragma unroll
  for (int i = 0; i < kStripes * Run; ++i) body(share[i / Run][i % Run], i / Run, i % Run);
}

template <int Run>
KITCHEN_DEVICE float sum_of(const Packed<float, Run>& values) {
  float sum = values[0];
#pragma unroll
  for (int i = 1; i < Run; ++i) sum += values[i];
  return sum;
}

template <int Run>
KITCHEN_DEVICE float sum_of_squares(const Packed<float, Run>& values) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < Run; ++i) sum = fma(values[i], values[i], sum);
  return sum;
}

// Without the copies that stand in for columns beyond the row.
template <int Run, class OfRun>
KITCHEN_DEVICE float sum_over_runs(const Share<Run>& share, const Columns& columns, u32 width,
                                   OfRun sum_run) {
  float sum = 0.0f;
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const float of_run = settled(sum_run(share[stripe]));
    sum += columns[stripe] < width ? of_run : 0.0f;
  }
  return sum;
}

template <int Run>
KITCHEN_DEVICE float sum_of(const Share<Run>& share, const Columns& columns, u32 width) {
  return sum_over_runs(share, columns, width, [](const auto& run) KITCHEN_INLINE { return sum_of(run); });
}

template <int Run>
KITCHEN_DEVICE float sum_of_squares(const Share<Run>& share, const Columns& columns, u32 width) {
  return sum_over_runs(share, columns, width,
                       [](const auto& run) KITCHEN_INLINE { return sum_of_squares(run); });
}

// NaN for a row with an infinity, which would otherwise turn the rest of the row into zeros.
KITCHEN_DEVICE float inverse_root_mean(float sum, u32 count, float eps) {
  return sum < kInfinity ? fast_rsqrt(fma(sum, fast_rcp(float(count)), eps)) : __builtin_nanf("");
}

}  // namespace kitchen
