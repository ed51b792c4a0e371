// A workgroup's local data share, and the record of who has touched each byte of it.
//
// Barriers divide a workgroup's life into phases. Two accesses race if they come from different
// waves, overlap, are not both reads or both atomics, and are alive in the same phase. An access
// stays alive into the next phase unless its wave waited for it before signalling the barrier.
#pragma once

#include "wave.h"

namespace sim {

class Lds {
 public:
  bool checks_races = true;

  void begin_workgroup(u32 bytes, int waves);
  void arrive(const Wave& wave);
  void next_phase();

  // Checks and performs an access. `which` tells the two of a two-address instruction apart.
  void access(Wave& wave, const Instruction& instruction, int which, u32 lanes, const u64* offsets);

 private:
  static constexpr u32 kCapacity = 65536;

  struct Access {
    const Instruction* instruction;
    u32 lanes;
    bool earlier_phase;
    u16 offsets[kLanes];
  };
  struct Log {
    std::vector<Access> accesses;
    std::size_t finished = SIZE_MAX;  // how many were complete when the wave signalled
  };

  bool mark(const Access& access, int wave);
  void investigate(const Access& access, const Wave& wave, const Operand& data) const;

  u32 size_ = 0;
  bool touched_ = false;
  std::vector<Log> logs_;
  alignas(64) u8 bytes_[kCapacity];
  u8 writer_[kCapacity];
  u8 reader_[kCapacity];
};

}  // namespace sim
