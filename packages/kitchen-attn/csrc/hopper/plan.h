// Which of Hopper's INT8 attention kernels takes a problem, and in launches of what length.
#pragma once

#include "hopper/args.h"
#include "int8/plan.h"

namespace kitchen::attention {

// `forced_tiles` is 2 to take two tiles a step wherever long keys would.
inline Launch hopper_kernel(const Problem& problem, const AttendArgs& args, int forced_tiles) {
  // Two tiles a step are quicker, but round their weights against one maximum, which adds 4% to the error.
  // Dense attention takes them where they save the most.
  const bool sparse = args.routes.lists ||
                      (!args.mask.data && problem.dim == 128 && (problem.k.rows > 2048 || forced_tiles == 2));
  return {"attention_hopper",
          problem.kernel(sparse ? "attend_hopper_" : "attend_hopper_dense_"),
          {},
          4 * kWaveSize,
          hopper_shared_bytes(problem.dim, hopper_tiles(problem.dim, sparse))};
}

// An SM is more than four times as quick as the WGP that the portable launches are cut for.
inline i64 hopper_blocks_per_launch(const Hardware& hardware, int dim, int tiles) {
  return items_per_launch(hardware, dim, ceil_div(tiles, 4));
}

}  // namespace kitchen::attention
