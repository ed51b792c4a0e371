// The launcher of Hopper's INT8 attention, dense or sparse.
#pragma once

#include "common/pacing.h"
#include "hopper/plan.h"

namespace kitchen::attention {

// Blocks `first` to `end`, counted through the heads, of one tile of queries each.
inline void attend_on_hopper(const Queue& queue, const Problem& problem, AttendArgs args, Overrides overrides,
                             i64 first, i64 end, int forced_tiles = 0) {
  Launch launch = hopper_kernel(problem, args, forced_tiles);
  const i64 most =
      hopper_blocks_per_launch(queue.hardware(), problem.dim, problem.k.tiles() + args.extra_tiles);
  in_launches(first, end, overrides.limit(most), [&](i64 from, i64 count) {
    args.first_block = from;
    launch.grid = {count};
    queue.launch(launch, args);
  });
}

}  // namespace kitchen::attention
