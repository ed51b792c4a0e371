// Runs a grid: one workgroup after another, and each wave of a workgroup up to its next barrier.
#pragma once

#include <functional>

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
  u64 workgroups() const { return u64(grid[0]) * grid[1] * grid[2]; }
};

// Adds each instruction that runs to `executed`; its tally then describes this launch.
void run_grid(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
              std::vector<const Instruction*>& executed);

// Takes the place of the checked execution of each instruction.
class Executor {
 public:
  virtual void execute(Wave& wave, const Instruction& instruction) = 0;
};

// Runs one workgroup, by its place in the order of dispatch.
using RunWorkgroup = std::function<void(u64 place, Executor& executor)>;

// As run_grid, but only the workgroups that `choose` asks for. Races go unchecked, and spills are allowed.
void run_chosen(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
                std::vector<const Instruction*>& executed,
                const std::function<void(const RunWorkgroup&)>& choose);

}  // namespace sim
