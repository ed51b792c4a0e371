// Runs a grid's addresses through L2's slices, L2 and Infinity Cache.
//
// Workgroups come in cohorts of one for each WGP. A cohort moves in step, from barrier to barrier, and is
// taken to be out of step with the other cohorts that are resident.
#pragma once

#include "trace.h"

namespace sim::timing {

// timing/traces.py has the same fields.
struct Caches {
  u64 wgps, l2_bytes, infinity_cache_bytes;
  u64 slices, slice_bytes;  // each slice in turn takes this many consecutive bytes
};

// 16 ways, least recently used. It holds one line in kOneIn, and is that many times smaller.
class SampledCache {
 public:
  static constexpr u64 kOneIn = 16;
  static bool samples(u64 line);

  explicit SampledCache(u64 bytes) : lines_(bytes / kLineBytes / kOneIn, UINT64_MAX) {}
  bool hits(u64 line);

 private:
  static constexpr u64 kWays = 16;
  std::vector<u64> lines_;
};

class Traffic {
 public:
  explicit Traffic(const Caches& caches);

  // `phase` is the number of barriers that the workgroup has passed.
  void request(u32 phase, u64 line, u32 requests);
  void end_cohort(u64 workgroups);
  void summarize(Trace& trace) const;

 private:
  struct Phase {
    std::vector<u32> by_slice;  // these two are the current cohort's
    std::vector<u64> lines;
    u64 busiest = 0, total = 0;
  };

  u32 slices_, lines_a_slice_;
  SampledCache l2_, infinity_cache_;
  std::vector<Phase> phases_;
  u64 workgroups_ = 0, l2_misses_ = 0, infinity_cache_misses_ = 0;
};

// Spreads the bits of a line's number.
constexpr u64 mixed(u64 line) {
  line *= 0x9e3779b97f4a7c15;
  return (line ^ line >> 32) * 0xd6e8feb86659fd93 >> 16;
}

}  // namespace sim::timing
