// What the timing model keeps of a launch: a few workgroups' instructions, and the grid's traffic.
#pragma once

#include <vector>

#include "../instruction.h"

namespace sim::timing {

// Memory requests are counted in halves of a cache line.
constexpr u32 kLineBytes = 128, kRequestBytes = 64;

enum class Unit : u8 {
  matrix8,  // by the width of the operands
  matrix16,
  vector,
  transcendental,
  lds,
  global,
  scalar,
  scalar_load,
  wait,
  signal,
  barrier_wait,
  barrier,  // both at once
  hint,
};

// One instruction of the code, without its meaning. Scalar registers follow the vector ones.
struct Op {
  Unit unit;
  Counter counter;
  u8 cycles;    // of a vector instruction
  u8 moved;     // registers that a load fills or a store reads
  u32 allowed;  // of a wait: a byte for each counter
  u8 read_count, written_count;
  u16 read[28], written[9];

  static Op of(const Instruction& instruction);
};

// One execution of an Op.
struct Step {
  u16 op;
  u16 amount;  // passes over the LDS banks, or memory requests
};

using Workgroup = std::vector<std::vector<Step>>;  // by wave

// Means for one workgroup. timing/traces.py has the same fields.
struct Summary {
  double l2_bytes, infinity_cache_bytes, dram_bytes;  // that reach each level
  double crowding;
  double matrix, vector, instructions;
};

struct Trace {
  Summary summary{};
  std::vector<Op> ops;
  // For each stretch between barriers, the busiest slice's requests over the mean slice's.
  std::vector<float> crowding;
  std::vector<Workgroup> samples;

  std::string packed() const;
  static Trace unpacked(const char* bytes);
};

}  // namespace sim::timing
