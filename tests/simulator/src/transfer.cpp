#include "transfer.h"

#include "formats.h"
#include "syntax.h"

namespace sim {
namespace {

constexpr struct {
  std::string_view name, gfx10_name;
  u8 bytes;
  bool sext;
} kWidths[] = {
    {"u8", "ubyte", 1, false},      {"i8", "sbyte", 1, true},       {"b8", "byte", 1, false},
    {"u16", "ushort", 2, false},    {"i16", "sshort", 2, true},     {"b16", "short", 2, false},
    {"b32", "dword", 4, false},     {"b64", "dwordx2", 8, false},   {"b96", "dwordx3", 12, false},
    {"b128", "dwordx4", 16, false}, {"b256", "dwordx8", 32, false}, {"b512", "dwordx16", 64, false}};

constexpr struct {
  std::string_view name, other_name;
  Atomic atomic;
} kAtomics[] = {{"add_u32", "add", Atomic::add},
                {"sub_u32", "sub", Atomic::sub},
                {"min_i32", "smin", Atomic::min_i},
                {"max_i32", "smax", Atomic::max_i},
                {"min_u32", "umin", Atomic::min_u},
                {"max_u32", "umax", Atomic::max_u},
                {"and_b32", "and", Atomic::and_},
                {"or_b32", "or", Atomic::or_},
                {"xor_b32", "xor", Atomic::xor_},
                {"inc_u32", "inc", Atomic::inc},
                {"dec_u32", "dec", Atomic::dec},
                {"swap_b32", "swap", Atomic::swap},
                {"storexchg_b32", "wrxchg_b32", Atomic::swap},
                {"cmpswap_b32", "cmpswap", Atomic::compare_swap},
                {"cmpstore_b32", "cmpst_b32", Atomic::compare_swap},
                {"add_f32", "add_f32", Atomic::add_f},
                {"min_f32", "fmin", Atomic::min_f},
                {"max_f32", "fmax", Atomic::max_f}};

u32 combine(Atomic atomic, u32 old, u32 value, u32 expected) {
  const float x = as_float(old), y = as_float(value);
  switch (atomic) {
    case Atomic::add:
      return old + value;
    case Atomic::sub:
      return old - value;
    case Atomic::min_i:
      return i32(value) < i32(old) ? value : old;
    case Atomic::max_i:
      return i32(value) > i32(old) ? value : old;
    case Atomic::min_u:
      return value < old ? value : old;
    case Atomic::max_u:
      return value > old ? value : old;
    case Atomic::and_:
      return old & value;
    case Atomic::or_:
      return old | value;
    case Atomic::xor_:
      return old ^ value;
    case Atomic::inc:
      return old >= value ? 0 : old + 1;
    case Atomic::dec:
      return old == 0 || old > value ? value : old - 1;
    case Atomic::compare_swap:
      return old == expected ? value : old;
    case Atomic::add_f:
      return as_bits(x + y);
    case Atomic::min_f:
      return y < x || x != x ? value : old;
    case Atomic::max_f:
      return y > x || x != x ? value : old;
    default:
      return value;
  }
}

u8* pointer(u64 address) { return reinterpret_cast<u8*>(address); }

}  // namespace

bool parse_width(std::string name, Transfer& transfer, Operand& data) {
  const bool high = replace(name, "d16_hi_", "") || replace(name, "_d16_hi", "");
  const bool half = high || replace(name, "d16_", "") || replace(name, "_d16", "");
  for (const auto& width : kWidths) {
    if (name != width.name && name != width.gfx10_name) continue;
    transfer.bytes = width.bytes;
    transfer.sext = width.sext;
    data.width = half || (transfer.store && width.bytes < 4) ? 16 : 32;
    data.shift = high ? 16 : 0;
    return true;
  }
  return false;
}

bool parse_atomic(std::string name, Transfer& transfer) {
  replace(name, "_num_", "_");
  for (const auto& entry : kAtomics) {
    if (name == entry.name || name == entry.other_name) transfer.atomic = entry.atomic;
  }
  return transfer.atomic != Atomic::none;
}

void load_lanes(Wave& wave, const Instruction& instruction, int first, u32 lanes, u64 base,
                const u64* offsets) {
  u32(*to)[kLanes] = wave.v + first;
  const u32 shift = instruction.dst.shift, field = low_bits(~0u, instruction.dst.width) << shift;
  const bool sext = instruction.transfer.sext;
  with_width(instruction.transfer.bytes, [=]<int kBytes>() {
    for_lanes(lanes, [=](int l) {
      const u8* from = pointer(base + offsets[l]);
      if constexpr (kBytes >= 4) {
        for (int r = 0; r < kBytes / 4; ++r) to[r][l] = read_at<u32>(from + 4 * r);
      } else {
        const u32 bits = kBytes == 1 ? *from : read_at<u16>(from);
        const u32 value = sext ? sign_extend(bits, 8 * kBytes) : bits;
        to[0][l] = (to[0][l] & ~field) | (value << shift & field);
      }
    });
  });
}

void store_lanes(const Wave& wave, const Instruction& instruction, const Operand& data, u32 lanes, u64 base,
                 const u64* offsets) {
  const u32(*from)[kLanes] = wave.v + data.index;
  const u32 shift = data.shift;
  with_width(instruction.transfer.bytes, [=]<int kBytes>() {
    for_lanes(lanes, [=](int l) {
      u32 words[(kBytes + 3) / 4];
      for (int r = 0; r < (kBytes + 3) / 4; ++r) words[r] = from[r][l];
      if (kBytes < 4) words[0] >>= shift;
      std::memcpy(pointer(base + offsets[l]), words, kBytes);
    });
  });
}

void update_lanes(Wave& wave, const Instruction& instruction, int value, int expected, u32 lanes, u64 base,
                  const u64* offsets) {
  for_lanes(lanes, [&](int l) {
    if (offsets[l] % 4) {
      fault("misaligned atomic: lane %d has address 0x%llx", l, (unsigned long long)offsets[l]);
    }
    u8* at = pointer(base + offsets[l]);
    const u32 old = read_at<u32>(at);
    const u32 now = combine(instruction.transfer.atomic, old, wave.v[value][l], wave.v[expected][l]);
    std::memcpy(at, &now, sizeof now);
    if (instruction.dst.file == File::vector) wave.v[instruction.dst.index][l] = old;
  });
}

}  // namespace sim
