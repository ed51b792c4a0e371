// Replays traced workgroups on one WGP: four SIMDs, an LDS queue for each CU, and one way to memory.
#pragma once

#include "trace.h"

namespace sim::timing {

// In cycles. timing/model.py has the same fields.
struct Costs {
  double matrix8, matrix16;
  double moved_register;  // that a SIMD's arithmetic loses to each register loaded or stored
  double lds_pass;        // over the 32 banks
  double request;         // on the WGP's way to L2
  double slice_request;   // for each WGP, when the slices share the requests evenly
  double lds_latency, global_latency;
};

// The cycles that `workgroups` take, `resident` at a time.
double replay(const Trace& trace, const Costs& costs, u32 resident, u32 workgroups);

}  // namespace sim::timing
