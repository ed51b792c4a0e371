// Traces a launch of any size, at the cost of a few of its workgroups.
#pragma once

#include "../dispatch.h"
#include "traffic.h"

namespace sim::timing {

// Tensors are never touched: they read as zeros, and stores to them are dropped.
Trace trace(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch, const Caches& caches,
            std::vector<const Instruction*>& executed);

}  // namespace sim::timing
