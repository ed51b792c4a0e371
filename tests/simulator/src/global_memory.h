// The memory that a launch may touch. Simulated addresses are the host's own.
#pragma once

#include "footprint.h"
#include "wave.h"

namespace sim {

// The bytes of one tensor: runs of `run` bytes, repeated along each axis.
struct Extent {
  struct Axis {
    u64 size, stride;
  };
  std::string name;
  u64 base = 0, span = 0, run = 0;
  std::vector<Axis> axes;  // from the largest stride down; none if the span has no gaps
  bool writable = true;

  bool holds(u64 address, u64 bytes) const;
};

class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Extent> extents) : extents_(std::move(extents)) {}

  void check(u32 lanes, const u64* addresses, u32 bytes, bool writes);
  void check_scalar(u64 address, u32 bytes);

  // Waves of a workgroup may hand data over through global memory, under the rule for LDS: the
  // store must have been waited for before a barrier that comes before the load.
  void begin_workgroup(int waves);
  void record_store(const Wave& wave, const Instruction& instruction, u32 lanes, const u64* addresses);
  void check_load(const Wave& wave, u32 lanes, const u64* addresses, u32 bytes) const;
  void check_store(const Wave& wave, const Instruction& instruction, u32 lanes, const u64* addresses);
  void arrive(const Wave& wave);
  void next_phase();

 private:
  struct Span {
    u64 begin = UINT64_MAX, end = 0;
    bool meets(const Span& other) const { return begin < other.end && other.begin < end; }
    void include(const Span& other);
  };
  struct Store {
    const Instruction* instruction;
    u32 lanes;
    bool earlier_phase;
    Span span;
    u64 addresses[kLanes];
  };
  struct Log {
    std::vector<Store> stores;
    Span span;
    std::size_t finished = SIZE_MAX;  // how many were complete when the wave signalled
  };

  static Span span_of(u32 lanes, const u64* addresses, u32 bytes);
  void check_not_stored(u64 address, u32 bytes) const;
  const Extent* find(u64 address, u64 bytes, bool writes);
  [[noreturn]] void refuse(const std::string& who, u64 address, u32 bytes, bool writes) const;

  std::vector<Extent> extents_;
  std::size_t recent_ = 0;
  std::vector<Log> logs_;
  Footprint footprint_;
};

}  // namespace sim
