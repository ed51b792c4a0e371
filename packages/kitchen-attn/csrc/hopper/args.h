// What Hopper's INT8 attention kernels and their launcher agree on, besides the portable arguments.
#pragma once

#include "int8/args.h"

namespace kitchen::attention {

// The Hopper loop takes this many tiles a step, and has two steps in shared memory.
constexpr int kHopperStages = 2;
KITCHEN_SHARED_CODE int hopper_tiles(int dim, bool sparse) { return sparse && dim <= 128 ? 2 : 1; }
KITCHEN_SHARED_CODE int hopper_shared_bytes(int dim, int tiles) {
  return (1 + 2 * kHopperStages * tiles) * kTile * dim + 256;
}

}  // namespace kitchen::attention
