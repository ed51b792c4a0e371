// The ways in which a lane operation is run.
#pragma once

#include "instruction.h"

namespace sim {

void run_vector(Wave&, const Instruction&);
void run_pair(Wave&, const Instruction&);     // both halves read before either writes
void run_uniform(Wave&, const Instruction&);  // scalar sources and a scalar result
// run_vector, quicker, for a product with a row_share and no other modifier: nearly all that gfx10.3 runs.
void run_row_product(Wave&, const Instruction&);

// Gathers `values` into `shuffled`, and returns the lanes that go on to be written.
u32 shuffle_lanes(const LaneShuffle& shuffle, u32 exec, const u32* values, u32* shuffled);

}  // namespace sim
