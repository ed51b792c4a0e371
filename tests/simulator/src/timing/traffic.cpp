#include "traffic.h"

#include <algorithm>

namespace sim::timing {

bool SampledCache::samples(u64 line) { return (mixed(line) >> 40) % kOneIn == 0; }

bool SampledCache::hits(u64 line) {
  u64* const set = &lines_[mixed(line) % (lines_.size() / kWays) * kWays];
  u64* const way = std::find(set, set + kWays - 1, line);
  const bool hit = *way == line;
  std::copy_backward(set, way, way + 1);
  *set = line;
  return hit;
}

Traffic::Traffic(const Caches& caches)
    : slices_(caches.slices),
      lines_a_slice_(caches.slice_bytes / kLineBytes),
      l2_(caches.l2_bytes),
      infinity_cache_(caches.infinity_cache_bytes) {}

void Traffic::request(u32 phase, u64 line, u32 requests) {
  if (phase >= phases_.size()) phases_.resize(phase + 1, {std::vector<u32>(slices_), {}});
  phases_[phase].by_slice[u32(line) / lines_a_slice_ % slices_] += requests;
  if (SampledCache::samples(line)) phases_[phase].lines.push_back(line);
}

void Traffic::end_cohort(u64 workgroups) {
  workgroups_ += workgroups;
  for (Phase& phase : phases_) {
    phase.busiest += std::ranges::max(phase.by_slice);
    for (u32& requests : phase.by_slice) phase.total += requests, requests = 0;
    // A stored line is fetched by no one and written back once, so it costs what a loaded one does.
    for (u64 line : phase.lines) {
      if (l2_.hits(line)) continue;
      ++l2_misses_;
      infinity_cache_misses_ += !infinity_cache_.hits(line);
    }
    phase.lines.clear();
  }
}

void Traffic::summarize(Trace& trace) const {
  const auto crowding = [&](u64 busiest, u64 total) { return total ? double(busiest) * slices_ / total : 1; };
  u64 busiest = 0, total = 0;
  for (const Phase& phase : phases_) {
    trace.crowding.push_back(crowding(phase.busiest, phase.total));
    busiest += phase.busiest, total += phase.total;
  }
  const double bytes_a_miss = double(SampledCache::kOneIn * kLineBytes) / workgroups_;
  trace.summary.l2_bytes = double(total) * kRequestBytes / workgroups_;
  trace.summary.infinity_cache_bytes = l2_misses_ * bytes_a_miss;
  trace.summary.dram_bytes = infinity_cache_misses_ * bytes_a_miss;
  trace.summary.crowding = crowding(busiest, total);
}

}  // namespace sim::timing
