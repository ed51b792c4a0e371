// The state of one wave of 32 lanes.
#pragma once

#include <vector>

#include "instruction.h"

namespace sim {

class Lds;
class GlobalMemory;

// Flat addresses with these upper bits lie in LDS. No host address has them.
constexpr u64 kLdsAperture = 0x7f00000000000000;

// A NaN in fp32, fp16 and bf16, and far out of range as an offset.
constexpr u32 kPoison = 0xffddffdd;

// Memory instructions take effect at once. This keeps what the hardware would still have in
// flight, and stops whatever touches a register that is not certain to have arrived.
class Scoreboard {
 public:
  void reset(Family family);
  void issue(const Instruction& instruction);
  void wait(Counter counter, u32 allowed);
  u32 accesses_in_flight(Counter counter) const;

  void check(const Instruction& instruction) const {
    if (pending_.meets(instruction.touched)) examine(instruction);
  }

 private:
  void examine(const Instruction& instruction) const;

  Family family_;
  RegisterSet pending_;
  std::vector<const Instruction*> queues_[kCounters];
};

struct Wave {
  enum class State { running, at_barrier, ended };

  alignas(64) u32 v[kVectorRegisters][kLanes];
  u32 s[kScalarRegisters];
  u32 pc;  // of the next instruction, from the start of the image
  State state;
  bool signalled;  // has arrived at the barrier that it will wait for next
  bool flush_f32;  // treats fp32 subnormals as zero
  int index;
  u64 image;
  Scoreboard scoreboard;
  std::vector<u8> scratch;  // lane after lane
  Lds* lds;
  GlobalMemory* memory;

  u32 exec() const { return s[kExec]; }

  u64 scalar(const Operand& operand) const {
    if (operand.file != File::scalar) return operand.value;
    return s[operand.index] | (operand.count > 1 ? u64(s[operand.index + 1]) << 32 : 0);
  }

  void set_scalar(const Operand& operand, u64 value) {
    s[operand.index] = u32(value);
    if (operand.count > 1) s[operand.index + 1] = u32(value >> 32);
  }

  void set_vector(int index, const u32* __restrict values, u32 lanes) {
    u32* __restrict to = v[index];
    if (lanes == kAllLanes) {
      std::memcpy(to, values, sizeof v[0]);
    } else {
      for (int l = 0; l < kLanes; ++l) to[l] = lanes >> l & 1 ? values[l] : to[l];
    }
  }
};

}  // namespace sim
