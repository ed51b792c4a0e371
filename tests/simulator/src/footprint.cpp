#include "footprint.h"

#include <algorithm>

namespace sim {

void Footprint::add(u64 address, u32 bytes) {
  if (!current_.empty() && current_.back().end == address) {
    current_.back().end += bytes;
  } else {
    current_.push_back({address, address + bytes});
  }
}

void Footprint::end_workgroup() {
  for (const auto [begin, end] : current_) {
    for (u64 at = begin; at < end;) {
      const u64 first = at / kPageBytes * kPageBytes, last = std::min(end, first + kPageBytes);
      const auto [page, is_new] = pages_.try_emplace(first);
      for (; at < last; ++at) page->second.bits[(at - first) / 8] |= 1 << at % 8;
      if (is_new) cover(first);
    }
  }
  current_.clear();
}

void Footprint::cover(u64 page) {
  const auto distance = [page](const Run& run) {
    return page < run.begin ? run.begin - page : page < run.end ? 0 : page - run.end;
  };
  const auto nearest = std::ranges::min_element(bounds_, {}, distance);
  if (nearest == bounds_.end() || (distance(*nearest) > 8 * kPageBytes && bounds_.size() < 8)) {
    bounds_.push_back({page, page + kPageBytes});
  } else {
    *nearest = {std::min(nearest->begin, page), std::max(nearest->end, page + kPageBytes)};
  }
}

u32 Footprint::stored(u64 address, u32 bytes) const {
  const u32 offset = address % kPageBytes, here = std::min<u32>(bytes, kPageBytes - offset);
  const auto page = pages_.find(address - offset);
  const u32 bits = page == pages_.end() ? 0 : read_at<u32>(page->second.bits + offset / 8) >> offset % 8;
  return low_bits(bits, here) | (here < bytes ? stored(address + here, bytes - here) << here : 0);
}

bool Footprint::may_hold(u64 begin, u64 end) const {
  return std::ranges::any_of(bounds_, [=](const Run& run) { return begin < run.end && run.begin < end; });
}

}  // namespace sim
