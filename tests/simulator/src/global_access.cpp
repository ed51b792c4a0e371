// Global, flat, scratch and scalar memory instructions.
#include "global_memory.h"
#include "lds.h"
#include "syntax.h"
#include "transfer.h"

namespace sim {

// src[0] is the vector address, src[1] the data and src[2] the scalar base, if there is one.
void find_addresses(const Wave& wave, const Instruction& instruction, u64* __restrict addresses) {
  const Operand& address = instruction.src[0];
  const u64 base = wave.scalar(instruction.src[2]) + i64(instruction.transfer.offset[0]);
  const u32* low = wave.v[address.index];
  for (int l = 0; l < kLanes; ++l) addresses[l] = base + low[l];
  if (address.count == 1) return;
  const u32* high = wave.v[address.index + 1];
  for (int l = 0; l < kLanes; ++l) addresses[l] += u64(high[l]) << 32;
}

namespace {

void access_global(Wave& wave, const Instruction& instruction, u32 lanes, const u64* addresses) {
  const Transfer& transfer = instruction.transfer;
  const Operand& data = instruction.src[1];
  const bool writes = transfer.store || transfer.atomic != Atomic::none;
  wave.memory->check(lanes, addresses, transfer.bytes, writes);

  u32 low_address_bits = 0;
  for (int l = 0; l < kLanes; ++l) low_address_bits |= u32(addresses[l]) & -(lanes >> l & 1);
  Tally& sums = instruction.tally;
  sums.misaligned += low_address_bits % natural_alignment(transfer.bytes) != 0;
  (writes ? sums.bytes_written : sums.bytes_read) += transfer.bytes * std::popcount(lanes);

  if (transfer.store) {
    wave.memory->check_store(wave, instruction, lanes, addresses);
    store_lanes(wave, instruction, data, lanes, 0, addresses);
  } else if (writes) {
    update_lanes(wave, instruction, data.index, instruction.immediate, lanes, 0, addresses);
  } else {
    wave.memory->check_load(wave, lanes, addresses, transfer.bytes);
    load_lanes(wave, instruction, instruction.dst.index, lanes, 0, addresses);
  }
}

// Serves the lanes of a flat instruction that point into LDS, and returns the others.
u32 access_aperture(Wave& wave, const Instruction& instruction, const u64* addresses) {
  u64 offsets[kLanes];
  u32 local = 0;
  for (int l = 0; l < kLanes; ++l) {
    offsets[l] = u32(addresses[l]);
    local |= u32(addresses[l] - offsets[l] == kLdsAperture) << l;
  }
  local &= wave.exec();
  if (local) wave.lds->access(wave, instruction, 0, local, offsets);
  return wave.exec() & ~local;
}

void run_global(Wave& wave, const Instruction& instruction) {
  u64 addresses[kLanes];
  find_addresses(wave, instruction, addresses);
  const u32 lanes = instruction.transfer.flat ? access_aperture(wave, instruction, addresses) : wave.exec();
  if (lanes) access_global(wave, instruction, lanes, addresses);
  if (instruction.counter == Counter::store) {
    wave.memory->record_store(wave, instruction, lanes, addresses);
  }
  wave.scoreboard.issue(instruction);
}

void run_scratch(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  const Operand& address = instruction.src[0];
  const u32 size = wave.scratch.size() / kLanes, start = wave.scalar(instruction.src[2]) + transfer.offset[0];
  u64 offsets[kLanes];
  for_lanes(wave.exec(), [&](int l) {
    const u32 at = start + (address.file == File::vector ? wave.v[address.index][l] : 0);
    if (u64(at) + transfer.bytes > size) fault("outside scratch memory: lane %d accesses offset %u", l, at);
    offsets[l] = l * size + at;
  });
  const u64 base = reinterpret_cast<u64>(wave.scratch.data());
  if (transfer.store) {
    store_lanes(wave, instruction, instruction.src[1], wave.exec(), base, offsets);
  } else {
    load_lanes(wave, instruction, instruction.dst.index, wave.exec(), base, offsets);
  }
  wave.scoreboard.issue(instruction);
}

void run_scalar_load(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  const u64 address =
      wave.scalar(instruction.src[0]) + wave.scalar(instruction.src[1]) + i64(transfer.offset[0]);
  wave.memory->check_scalar(address, transfer.bytes);
  u32* to = wave.s + instruction.dst.index;
  *to = 0;
  std::memcpy(to, reinterpret_cast<const void*>(address), transfer.bytes);
  if (transfer.sext) *to = sign_extend(*to, 8 * transfer.bytes);
  wave.scoreboard.issue(instruction);
}

// Caches are not modelled, so their hints change nothing.
void ignore_cache_policy(Syntax& syntax) {
  for (const char* key : {"glc", "slc", "dlc", "th", "scope"}) syntax.flag(key);
}

bool bind_scalar_load(const std::string& width, Syntax& syntax, Instruction& instruction) {
  instruction.dst = syntax.operand(0);
  if (!parse_width(width, instruction.transfer, instruction.dst)) return false;
  instruction.src[0] = syntax.operand(1, 'q');
  instruction.src[1] = syntax.operand(2, 'q');
  instruction.transfer.offset[0] = syntax.number("offset");
  ignore_cache_policy(syntax);
  instruction.kind = Kind::scalar;
  instruction.counter = Counter::scalar;
  instruction.run = run_scalar_load;
  return true;
}

}  // namespace

bool bind_global(Syntax& syntax, Instruction& instruction) {
  std::string name = syntax.name;
  if (remove_prefix(name, "s_load_")) return bind_scalar_load(name, syntax, instruction);
  Transfer& transfer = instruction.transfer;
  transfer.flat = remove_prefix(name, "flat_");
  transfer.scratch = remove_prefix(name, "scratch_");
  if (!transfer.flat && !transfer.scratch && !remove_prefix(name, "global_")) return false;
  const bool loads = remove_prefix(name, "load_");
  transfer.store = remove_prefix(name, "store_");
  const bool atomic = remove_prefix(name, "atomic_");
  if (!loads && !transfer.store && !atomic) return false;

  const bool returns = loads || syntax.operands.size() + transfer.flat == 4;
  std::size_t next = 0;
  if (returns) instruction.dst = syntax.operand(next++);
  instruction.src[0] = syntax.operand(next++);
  if (!loads) instruction.src[1] = syntax.operand(next++);
  if (!transfer.flat) instruction.src[2] = syntax.operand(next++, 'q');
  Operand& data = loads ? instruction.dst : instruction.src[1];
  if (atomic ? !parse_atomic(name, transfer) : !parse_width(name, transfer, data)) return false;
  if (transfer.atomic == Atomic::compare_swap) instruction.immediate = data.index + 1;
  transfer.addresses = 1;
  transfer.offset[0] = syntax.number("offset");
  ignore_cache_policy(syntax);
  instruction.kind = Kind::global;
  instruction.counter = returns ? Counter::load : Counter::store;
  instruction.run = transfer.scratch ? run_scratch : run_global;
  return true;
}

}  // namespace sim
