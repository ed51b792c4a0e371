// Launches the flat kernels and the row kernels.
#pragma once

#include <array>

#include "arguments.h"
#include "kitchen/host/bindings.h"

namespace kitchen {

// One launch takes fewer than 2^32 threads.
constexpr i64 kFlatThreadsPerLaunch = 1LL << 30;

template <class Arguments>
void launch_flat(const Queue& queue, const char* image, const std::string& kernel, i64 elements,
                 bool as_vectors, Arguments args) {
  const i64 runs = as_vectors ? elements / kFlatRun : 0;
  const i64 threads = round_up<i64>(runs, kWaveSize) + elements - runs * kFlatRun;
  for (i64 first = 0; first < threads; first += kFlatThreadsPerLaunch) {
    args.grid = {elements, runs, first};
    const i64 blocks = ceil_div<i64>(lesser(threads - first, kFlatThreadsPerLaunch), kFlatThreads);
    queue.launch({image, kernel, {blocks}, kFlatThreads}, args);
  }
}

// kitchen_quant._plan.Plan, and kitchen_quant._operands.Layout.
using Plan = std::array<u32, 6>;
using Layout = std::array<i64, 4>;

inline RowGrid grid_of(const Plan& plan) {
  const auto [rows, width, true_width, teams_per_row, rows_per_block, threads] = plan;
  const u32 steps = ceil_div(width, teams_per_row * kSegment);
  return {rows, width, true_width, teams_per_row, rows_per_block, steps, ceil_div(1u << 16, teams_per_row)};
}

template <class Arguments>
void launch_rows(const Queue& queue, const char* image, const std::string& kernel, const Plan& plan,
                 const Arguments& args) {
  queue.launch({image, kernel, {ceil_div(args.grid.rows, args.grid.rows_per_block)}, int(plan.back())}, args);
}

inline RowOperand operand_of(Address data, const Layout& layout) {
  return {data, Dtype(layout[0]), u32(layout[1]), layout[2], layout[3]};
}

}  // namespace kitchen
