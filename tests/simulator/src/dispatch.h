// Runs a grid: one workgroup after another, and each wave of a workgroup up to its next barrier.
#pragma once

#include "code_object.h"
#include "global_memory.h"

namespace sim {

struct Dispatch {
  u32 grid[3], block[3];
  u32 dynamic_lds_bytes;
  void** parameters;
  std::vector<Extent> tensors;
  u64 instruction_limit;  // for each workgroup

  u32 threads() const { return block[0] * block[1] * block[2]; }
};

// Adds each instruction that runs to `executed`; its tally then describes this launch.
void run_grid(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
              std::vector<const Instruction*>& executed);

}  // namespace sim
