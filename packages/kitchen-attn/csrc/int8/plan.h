// The height of attention's blocks and the length of its launches, as pure functions of shape and device.
#pragma once

#include "int8/workspace.h"

namespace kitchen::attention {

// How many items, each costing `tile_pairs` products of a tile of Q with one of K and V, one launch takes.
// A display driver resets the GPU after two seconds. A WGP of the slowest card we plan for (RX 6800 XT,
// 2.3 T/s) does 2^38 operations in 0.12 s at its peak, and so in half a second at a quarter of it.
inline i64 items_per_launch(const Hardware& hardware, int dim, i64 tile_pairs) {
  const i64 budget = i64(1) << 38;
  const i64 each = greater<i64>(budget / (4 * kTile * kTile * (dim > 128 ? 384 : dim)) / tile_pairs, 1);
  // Whole rounds of resident blocks, whether 3, 4, 6, 8 or 12 fit.
  return (each > 24 ? each / 24 * 24 : each) * hardware.multiprocessors;
}

// For checks and tests: the height of the portable loop's blocks, which also asks for that loop, and the most
// blocks in a launch. 0 leaves the choice to the plan.
struct Overrides {
  int rows, most_blocks;

  Overrides(const std::array<int, 2>& n) : rows(n[0]), most_blocks(n[1]) {}
  i64 limit(i64 chosen) const { return most_blocks ? most_blocks : chosen; }
};

// How many query rows a block of dense attention takes. Tall blocks share their keys, short ones fill the
// GPU.
inline int dense_rows(const Hardware& hardware, const Problem& problem, Overrides overrides) {
  constexpr int kTall = 2 * kTile;
  if (problem.dim > 128) return kTile;
  if (overrides.rows) return overrides.rows;
  const i64 blocks = problem.q_heads() * ceil_div(problem.q.rows, kTall);
  const int wasted = round_up(problem.q.rows, kTall) - round_up(problem.q.rows, kTile);
  return blocks >= 2 * hardware.multiprocessors && 8 * wasted <= problem.q.rows ? kTall : kTile;
}

}  // namespace kitchen::attention
