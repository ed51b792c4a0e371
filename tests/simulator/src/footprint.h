// The bytes that earlier workgroups of a launch have stored. Nothing orders workgroups on the hardware, so a
// later one that depends on those bytes, or changes them, is in a race.
#pragma once

#include <unordered_map>
#include <vector>

#include "base.h"

namespace sim {

class Footprint {
 public:
  // The current workgroup's stores count only once it has ended.
  void add(u64 address, u32 bytes);
  void end_workgroup();

  // A bit for each of up to 16 bytes.
  u32 stored(u64 address, u32 bytes) const;

  // False only if no byte from `begin` up to `end` has been stored.
  bool may_hold(u64 begin, u64 end) const;

 private:
  static constexpr u64 kPageBytes = 4096;

  struct Run {
    u64 begin, end;
  };
  struct Page {
    u8 bits[kPageBytes / 8 + 3] = {};  // the padding lets a word be read at any byte
  };

  void cover(u64 page);

  std::vector<Run> current_;
  std::vector<Run> bounds_;  // a few ranges that cover every stored byte
  std::unordered_map<u64, Page> pages_;
};

}  // namespace sim
