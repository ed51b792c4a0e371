#include "lds.h"

#include "syntax.h"
#include "transfer.h"

namespace sim {
namespace {

// A byte's reader or writer is a wave's index plus one, or one of these.
constexpr u8 kNobody = 0;
constexpr u8 kSeveral = 0x40;
constexpr u8 kAtomically = 0x80;  // added to a writer
constexpr u8 kNeverWritten = 0x3f;

using Tags = u8 __attribute__((vector_size(16)));

template <int kBytes>
Tags load_tags(const u8* from) {
  Tags tags{};
  std::memcpy(&tags, from, kBytes);
  return tags;
}

bool any(Tags tags) {
  u64 halves[2];
  std::memcpy(halves, &tags, sizeof halves);
  return halves[0] | halves[1];
}

Tags foreign(Tags tags, u8 me) { return Tags((tags != kNobody) & (tags != me)); }

// The extra cycles of one access. The 32 banks of 4 bytes serve 128 bytes' worth of lanes at a time, and
// lanes that want the same word share a cycle.
u32 count_conflicts(const Transfer& transfer, u32 lanes, const u64* offsets) {
  constexpr u32 kCrossedGroups[] = {0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000};
  const u32 bytes = transfer.bytes;
  const int group = bytes <= 4 ? 32 : bytes == 8 ? 16 : 8;
  u32 extra = 0;
  for (int first = 0; first < kLanes; first += group) {
    const u32 together = transfer.crossed_lanes ? kCrossedGroups[first / 8] : low_bits(~0u, group) << first;
    u32 words[32][2 * kLanes], wanted[32] = {}, cycles = 1;
    for_lanes(lanes & together, [&](int l) {
      for (u32 word = offsets[l] / 4; word <= (offsets[l] + bytes - 1) / 4; ++word) {
        u32 seen = 0, &count = wanted[word % 32];
        while (seen < count && words[word % 32][seen] != word) ++seen;
        if (seen == count) words[word % 32][count++] = word;
        if (count > cycles) cycles = count;
      }
    });
    extra += cycles - 1;
  }
  return extra;
}

void tally(const Instruction& instruction, u32 lanes, const u64* offsets) {
  const Transfer& transfer = instruction.transfer;
  const u32 origin = offsets[std::countr_zero(lanes)] & ~3;
  u64 pattern = lanes;
  u32 low_address_bits = 0;
  for (int l = 0; l < kLanes; ++l) {
    const u32 active = -(lanes >> l & 1);
    pattern += u64((u32(offsets[l]) - origin) & active) * ((0x9e3779b9u * (l + 1) * (l + 7)) ^ l << 9);
    low_address_bits |= u32(offsets[l]) & active;
  }
  if (pattern != transfer.last_pattern) {
    transfer.last_pattern = pattern;
    transfer.last_conflicts = count_conflicts(transfer, lanes, offsets);
  }
  Tally& sums = instruction.tally;
  sums.conflicts += transfer.last_conflicts;
  sums.misaligned += low_address_bits % natural_alignment(transfer.bytes) != 0;
  const bool writes = transfer.store || transfer.atomic != Atomic::none;
  (writes ? sums.bytes_written : sums.bytes_read) += transfer.bytes * std::popcount(lanes);
}

void run_lds(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  u64 offsets[2][kLanes];  // taken first, as a load may overwrite its own address
  for (int which = 0; which < transfer.addresses; ++which) {
    for (int l = 0; l < kLanes; ++l) {
      offsets[which][l] = u32(wave.v[instruction.src[0].index][l] + transfer.offset[which]);
    }
  }
  for (int which = 0; which < transfer.addresses; ++which) {
    wave.lds->access(wave, instruction, which, wave.exec(), offsets[which]);
  }
  wave.scoreboard.issue(instruction);
}

}  // namespace

void Lds::begin_workgroup(u32 bytes, int waves) {
  size_ = bytes;
  touched_ = false;
  logs_.resize(waves);
  for (Log& log : logs_) log.accesses.clear(), log.finished = SIZE_MAX;
  std::memset(writer_, kNeverWritten, size_);
  std::memset(reader_, kNobody, size_);
}

void Lds::arrive(const Wave& wave) {
  Log& log = logs_[wave.index];
  const std::size_t unfinished = wave.scoreboard.accesses_in_flight(Counter::lds);
  log.finished = log.accesses.size() > unfinished ? log.accesses.size() - unfinished : 0;
}

void Lds::next_phase() {
  if (!checks_races) return;
  if (touched_) {
    for (u32 i = 0, size = size_; i < size; ++i) {
      writer_[i] = writer_[i] == kNeverWritten ? kNeverWritten : kNobody;
    }
    std::memset(reader_, kNobody, size_);
  }
  touched_ = false;
  for (std::size_t wave = 0; wave < logs_.size(); ++wave) {
    auto& [accesses, finished] = logs_[wave];
    accesses.erase(accesses.begin(),
                   finished < accesses.size() ? accesses.begin() + finished : accesses.end());
    finished = SIZE_MAX;
    for (Access& access : accesses) {
      access.earlier_phase = touched_ = true;
      mark(access, wave);
    }
  }
}

// Records an access. Answers whether another wave, or no writer at all, may have been in its way.
bool Lds::mark(const Access& access, int wave) {
  const Transfer& transfer = access.instruction->transfer;
  const u8 me = wave + 1;
  Tags trouble{};
  with_width(transfer.bytes, [&]<int kBytes>() {
    const auto each = [&](u8* recorded, u8 own, auto examine) {
      for_lanes(access.lanes, [&](int l) {
        const u32 at = access.offsets[l];
        Tags tags = examine(load_tags<kBytes>(writer_ + at), load_tags<kBytes>(reader_ + at));
        tags = (tags & kSeveral) | (~tags & me) | own;
        std::memcpy(recorded + at, &tags, kBytes);
      });
    };
    if (transfer.atomic != Atomic::none) {
      each(writer_, kAtomically, [&](Tags writers, Tags readers) {
        trouble |= (foreign(writers, me) & Tags(writers < kAtomically)) | foreign(readers, me);
        return foreign(writers & u8(~kAtomically), me);
      });
    } else if (transfer.store) {
      each(writer_, 0, [&](Tags writers, Tags readers) {
        const Tags others = foreign(writers & u8(~kAtomically), me) & Tags(writers != kNeverWritten);
        trouble |= others | foreign(readers, me);
        return others;
      });
    } else {
      each(reader_, 0, [&](Tags writers, Tags readers) {
        trouble |= foreign(writers & u8(~kAtomically), me);
        return foreign(readers, me);
      });
    }
  });
  return any(trouble);
}

// Finds what `mark` objected to. Waves that store the same bytes to one place do not race.
void Lds::investigate(const Access& access, const Wave& wave, const Operand& data) const {
  const Transfer& mine = access.instruction->transfer;
  const bool reads = !mine.store && mine.atomic == Atomic::none;
  const char* verb = mine.store ? "writes" : reads ? "reads" : "updates";
  bool explained = mine.store;
  for (std::size_t other = 0; other < logs_.size(); ++other) {
    if (int(other) == wave.index) continue;
    for (const Access& earlier : logs_[other].accesses) {
      const Transfer& theirs = earlier.instruction->transfer;
      if (!mine.store && !theirs.store && reads == (theirs.atomic == Atomic::none)) continue;
      for_lanes(access.lanes, [&](int l) {
        const u32 at = access.offsets[l];
        bool overlaps = false;
        for_lanes(earlier.lanes, [&](int m) {
          overlaps |= earlier.offsets[m] < at + mine.bytes && at < earlier.offsets[m] + u32(theirs.bytes);
        });
        if (!overlaps) return;
        if (mine.store && theirs.store) {
          u32 words[4];
          for (int r = 0; r < data.count; ++r) words[r] = wave.v[data.index + r][l] >> data.shift;
          if (std::memcmp(words, bytes_ + at, mine.bytes) == 0) return;
        }
        fault("LDS race: lane %d %s offset %u, and wave %zu touches it with `%s` at 0x%x, %s", l, verb, at,
              other, earlier.instruction->text.c_str(), earlier.instruction->address,
              earlier.earlier_phase ? "which it had not waited for when it reached the barrier"
                                    : "with no barrier between");
      });
    }
  }
  if (explained) return;
  int lane = std::countr_zero(access.lanes);
  for_lanes(access.lanes, [&](int l) {
    // An atomic has already replaced the tags, so its first lane stands for the access.
    if (!explained && std::memchr(writer_ + access.offsets[l], kNeverWritten, mine.bytes)) {
      lane = l, explained = true;
    }
  });
  fault("uninitialized LDS: lane %d %s %d bytes at offset %u", lane, verb, mine.bytes, access.offsets[lane]);
}

void Lds::access(Wave& wave, const Instruction& instruction, int which, u32 lanes, const u64* offsets) {
  const Transfer& transfer = instruction.transfer;
  if (!checks_races) logs_[wave.index].accesses.clear();
  Access& access = logs_[wave.index].accesses.emplace_back(Access{&instruction, lanes, false, {}});
  if (!lanes) return;
  u32 outside = 0;
  for (int l = 0; l < kLanes; ++l) {
    access.offsets[l] = u16(offsets[l]);
    outside |= u32(offsets[l] + transfer.bytes > size_) << l;
  }
  if (outside & lanes) {
    const int lane = std::countr_zero(outside & lanes);
    fault("outside LDS: lane %d accesses %d bytes at offset %d, and the workgroup has %u bytes", lane,
          transfer.bytes, i32(offsets[lane]), size_);
  }
  touched_ = checks_races;
  const Operand& data = instruction.src[1 + which];
  if (checks_races && mark(access, wave.index)) investigate(access, wave, data);
  tally(instruction, lanes, offsets);

  const u64 base = reinterpret_cast<u64>(bytes_);
  if (transfer.atomic != Atomic::none) {
    update_lanes(wave, instruction, data.index, instruction.immediate, lanes, base, offsets);
  } else if (transfer.store) {
    store_lanes(wave, instruction, data, lanes, base, offsets);
  } else {
    const int first = instruction.dst.index + which * transfer.bytes / 4;
    load_lanes(wave, instruction, first, lanes, base, offsets);
  }
}

bool bind_lds(Syntax& syntax, Instruction& instruction) {
  std::string name = syntax.name;
  if (!remove_prefix(name, "ds_")) return false;
  Transfer& transfer = instruction.transfer;
  transfer.addresses = 1;
  const bool loads = remove_prefix(name, "load") || remove_prefix(name, "read");
  transfer.store =
      !name.starts_with("storexchg") && (remove_prefix(name, "store") || remove_prefix(name, "write"));
  const bool returns = loads || replace(name, "_rtn", "");
  std::size_t next = 0;
  if (returns) instruction.dst = syntax.operand(next++);
  for (int i = 0; i < 3 && next < syntax.operands.size(); ++i) {
    instruction.src[i] = syntax.operand(next++);
  }

  if (loads || transfer.store) {
    if (remove_prefix(name, "_2addr") || remove_prefix(name, "2")) transfer.addresses = 2;
    const int step = remove_prefix(name, "_stride64") || remove_prefix(name, "st64") ? 64 : 1;
    Operand& data = loads ? instruction.dst : instruction.src[1];
    if (!remove_prefix(name, "_") || !parse_width(name, transfer, data)) return false;
    transfer.crossed_lanes = loads && transfer.bytes == 16 && syntax.family != Family::gfx12;
    if (transfer.addresses == 2) {
      transfer.offset[0] = syntax.number("offset0") * step * transfer.bytes;
      transfer.offset[1] = syntax.number("offset1") * step * transfer.bytes;
    }
  } else if (!parse_atomic(name, transfer)) {
    return false;
  } else if (transfer.atomic == Atomic::compare_swap) {
    // gfx10.3 takes the expected value first; later families take it second.
    if (syntax.family == Family::gfx10) std::swap(instruction.src[1], instruction.src[2]);
    instruction.immediate = instruction.src[2].index;
  }
  if (transfer.addresses == 1) transfer.offset[0] = syntax.number("offset");
  instruction.kind = Kind::lds;
  instruction.counter = Counter::lds;
  instruction.run = run_lds;
  return true;
}

}  // namespace sim
