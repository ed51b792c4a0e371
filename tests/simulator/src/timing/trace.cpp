#include "trace.h"

#include <algorithm>
#include <span>

namespace sim::timing {
namespace {

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [=](std::string_view start) { return text.starts_with(start); });
}

Unit unit_of(const Instruction& instruction, std::string_view name) {
  if (name.starts_with("v_wmma")) return name.ends_with("16") ? Unit::matrix16 : Unit::matrix8;
  if (starts_with_any(name, {"v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_sin", "v_cos", "v_s_"})) {
    return Unit::transcendental;
  }
  switch (instruction.kind) {
    case Kind::matrix:
    case Kind::vector:
      return Unit::vector;
    case Kind::lds:
      return Unit::lds;
    case Kind::global:
      return Unit::global;
    case Kind::scalar:
      return instruction.counter == Counter::scalar ? Unit::scalar_load : Unit::scalar;
    default:
      if (name == "s_barrier") return Unit::barrier;
      if (name == "s_barrier_signal") return Unit::signal;
      if (name == "s_barrier_wait") return Unit::barrier_wait;
      const bool counts = starts_with_any(
          name, {"s_wait_loadcnt", "s_wait_storecnt", "s_wait_dscnt", "s_wait_kmcnt", "s_waitcnt_vscnt"});
      return counts || name == "s_waitcnt" ? Unit::wait : Unit::hint;
  }
}

u8 cycles_of(std::string_view name) {
  // For a matrix instruction, how many of them take the time of one.
  if (name.starts_with("v_wmma")) return name.ends_with("x16_iu4") ? 2 : 1;
  if (name.find("_f64") != name.npos) return 16;
  if (starts_with_any(name, {"v_mul_lo_u32", "v_mul_hi_u32", "v_mul_hi_i32", "v_mad_u64", "v_mad_i64",
                             "v_mad_co_u64", "v_mad_co_i64"})) {
    return name.find("24") == name.npos ? 4 : 1;
  }
  return name.find("64") < name.find("_e64") ? 2 : 1;
}

u8 list(const RegisterSet& set, std::span<u16> registers) {
  u8 count = 0;
  for (int r = 0; r < kVectorRegisters + kNull && count < registers.size(); ++r) {
    const int bit = r < kVectorRegisters ? 2 * r : r + kVectorRegisters;
    if (set.words[bit / 64] >> bit % 64 & (r < kVectorRegisters ? 3 : 1)) registers[count++] = r;
  }
  return count;
}

// One description of the layout serves both directions.
template <class Copy, class T>
void transfer(Copy& copy, std::vector<T>& items) {
  u64 size = items.size();
  copy(&size, sizeof size);
  items.resize(size);
  if constexpr (std::is_trivially_copyable_v<T>) {
    if (size) copy(items.data(), size * sizeof(T));
  } else {
    for (T& item : items) transfer(copy, item);
  }
}

void transfer(auto copy, Trace& trace) {
  copy(&trace.summary, sizeof trace.summary);
  transfer(copy, trace.ops);
  transfer(copy, trace.crowding);
  transfer(copy, trace.samples);
}

}  // namespace

Op Op::of(const Instruction& instruction) {
  const std::string_view name = std::string_view(instruction.text).substr(0, instruction.text.find(' '));
  Op op{};
  op.unit = unit_of(instruction, name);
  op.counter = instruction.counter;
  op.cycles = cycles_of(name);
  op.moved = (instruction.transfer.bytes + 3) / 4 * std::max<int>(instruction.transfer.addresses, 1);
  op.allowed = instruction.immediate;
  op.read_count = list(instruction.read, op.read);
  op.written_count = list(instruction.written, op.written);
  return op;
}

std::string Trace::packed() const {
  std::string bytes;
  Trace copy = *this;
  transfer([&](void* from, u64 size) { bytes.append(static_cast<char*>(from), size); }, copy);
  return bytes;
}

Trace Trace::unpacked(const char* bytes) {
  Trace trace;
  transfer([&](void* to, u64 size) { std::memcpy(to, bytes, size), bytes += size; }, trace);
  return trace;
}

}  // namespace sim::timing
