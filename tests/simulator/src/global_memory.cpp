#include "global_memory.h"

namespace sim {

using ull = unsigned long long;

bool Extent::holds(u64 address, u64 bytes) const {
  u64 offset = address - base;
  if (offset >= span || bytes > span - offset) return false;
  for (const Axis& axis : axes) {
    if (offset / axis.stride >= axis.size) return false;
    offset %= axis.stride;
  }
  return offset + bytes <= run;
}

void GlobalMemory::Span::include(const Span& other) {
  begin = other.begin < begin ? other.begin : begin;
  end = other.end > end ? other.end : end;
}

GlobalMemory::Span GlobalMemory::span_of(u32 lanes, const u64* addresses, u32 bytes) {
  u64 lowest = UINT64_MAX, highest = 0;
  for (u64 l = 0; l < kLanes; ++l) {
    const u64 active = -(u64(lanes) >> l & 1);
    const u64 low = addresses[l] | ~active, high = addresses[l] & active;
    lowest = low < lowest ? low : lowest;
    highest = high > highest ? high : highest;
  }
  return {lowest, highest > UINT64_MAX - bytes ? UINT64_MAX : highest + bytes};
}

const Extent* GlobalMemory::find(u64 address, u64 bytes, bool writes) {
  for (std::size_t tried = 0; tried < extents_.size(); ++tried) {
    const Extent& extent = extents_[recent_];
    if ((extent.writable || !writes) && extent.holds(address, bytes)) return &extent;
    if (++recent_ == extents_.size()) recent_ = 0;
  }
  return nullptr;
}

void GlobalMemory::refuse(const std::string& who, u64 address, u32 bytes, bool writes) const {
  const Extent* nearest = nullptr;
  u64 least = UINT64_MAX;
  for (const Extent& extent : extents_) {
    const u64 end = extent.base + extent.span;
    const u64 distance = address < extent.base ? extent.base - address
                         : address < end       ? 0
                                               : address - end + 1;
    if (!nearest || distance < least) least = distance, nearest = &extent;
  }
  const bool within = !least && address + bytes <= nearest->base + nearest->span;
  fault(
      "outside every tensor: %s %s %u bytes at 0x%llx, which is byte %lld of %s, spanning %llu "
      "bytes%s",
      who.c_str(), writes ? "writes" : "reads", bytes, ull(address), (long long)(address - nearest->base),
      nearest->name.c_str(), ull(nearest->span),
      !within                 ? ""
      : nearest->axes.empty() ? ", and read-only"
                              : ", in a gap of the view");
}

void GlobalMemory::check(u32 lanes, const u64* addresses, u32 bytes, bool writes) {
  const Span span = span_of(lanes, addresses, bytes);
  if (span.end - span.begin >= bytes && find(span.begin, span.end - span.begin, writes)) return;
  for_lanes(lanes, [&](int l) {
    if (!find(addresses[l], bytes, writes)) refuse(format("lane %d", l), addresses[l], bytes, writes);
  });
}

void GlobalMemory::check_scalar(u64 address, u32 bytes) {
  if (address % (bytes < 4 ? bytes : 4)) {
    fault("misaligned scalar load: the hardware drops the low bits of 0x%llx", ull(address));
  }
  // The compiler widens a narrower value that it knows to be aligned, and discards the rest.
  const u32 needed = bytes == 4 ? 1 : bytes;
  if (!find(address, needed, false)) refuse("the wave", address, bytes, false);
  for (u32 at = 0; at < bytes; at += 16) check_not_stored(address + at, bytes - at < 16 ? bytes - at : 16);
}

void GlobalMemory::check_not_stored(u64 address, u32 bytes) const {
  if (footprint_.stored(address, bytes)) {
    fault("race between workgroups: this one reads 0x%llx, which another has stored to", ull(address));
  }
}

// Workgroups may store the same value to one place.
void GlobalMemory::check_store(const Wave& wave, const Instruction& instruction, u32 lanes,
                               const u64* addresses) {
  const Operand& data = instruction.src[1];
  const u32 bytes = instruction.transfer.bytes;
  for_lanes(lanes, [&](int l) {
    for_lanes(footprint_.stored(addresses[l], bytes), [&](int byte) {
      const u8 mine = wave.v[data.index + byte / 4][l] >> (data.shift + byte % 4 * 8);
      if (mine == *reinterpret_cast<const u8*>(addresses[l] + byte)) return;
      fault("race between workgroups: this one changes 0x%llx, which another has stored to",
            ull(addresses[l] + byte));
    });
    footprint_.add(addresses[l], bytes);
  });
}

void GlobalMemory::begin_workgroup(int waves) {
  footprint_.end_workgroup();
  logs_.resize(waves);
  for (Log& log : logs_) log.stores.clear(), log.span = {}, log.finished = SIZE_MAX;
}

void GlobalMemory::record_store(const Wave& wave, const Instruction& instruction, u32 lanes,
                                const u64* addresses) {
  if (logs_.size() == 1) return;
  Log& log = logs_[wave.index];
  if (instruction.transfer.atomic != Atomic::none) lanes = 0;
  const Span span = lanes ? span_of(lanes, addresses, instruction.transfer.bytes) : Span{};
  Store& store = log.stores.emplace_back(Store{&instruction, lanes, false, span, {}});
  std::memcpy(store.addresses, addresses, sizeof store.addresses);
  log.span.include(span);
}

void GlobalMemory::check_load(const Wave& wave, u32 lanes, const u64* addresses, u32 bytes) const {
  const Span span = span_of(lanes, addresses, bytes);
  if (footprint_.may_hold(span.begin, span.end)) {
    for_lanes(lanes, [&](int l) { check_not_stored(addresses[l], bytes); });
  }
  for (std::size_t other = 0; other < logs_.size(); ++other) {
    if (int(other) == wave.index || !logs_[other].span.meets(span)) continue;
    for (const Store& store : logs_[other].stores) {
      if (!store.span.meets(span)) continue;
      for_lanes(lanes, [&](int l) {
        const Span mine{addresses[l], addresses[l] + bytes};
        for_lanes(store.span.meets(mine) ? store.lanes : 0, [&](int m) {
          const u64 at = store.addresses[m];
          if (!mine.meets({at, at + store.instruction->transfer.bytes})) return;
          fault(
              "global memory race: lane %d reads 0x%llx, and wave %zu writes it with `%s` at "
              "0x%x, %s",
              l, ull(addresses[l]), other, store.instruction->text.c_str(), store.instruction->address,
              store.earlier_phase ? "which it had not waited for when it reached the barrier"
                                  : "with no barrier between");
        });
      });
    }
  }
}

void GlobalMemory::arrive(const Wave& wave) {
  Log& log = logs_[wave.index];
  const std::size_t unfinished = wave.scoreboard.accesses_in_flight(Counter::store);
  log.finished = log.stores.size() > unfinished ? log.stores.size() - unfinished : 0;
}

void GlobalMemory::next_phase() {
  for (auto& [stores, span, finished] : logs_) {
    stores.erase(stores.begin(), finished < stores.size() ? stores.begin() + finished : stores.end());
    finished = SIZE_MAX;
    span = {};
    for (Store& store : stores) store.earlier_phase = true, span.include(store.span);
  }
}

}  // namespace sim
