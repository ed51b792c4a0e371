// Integer names, and the error that stops a launch.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

namespace sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using std::bit_cast;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = 0xffffffff;

enum class Family { gfx10, gfx11, gfx12 };

struct Fault {
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* pattern, ...);

template <class T>
T read_at(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Visit>
void for_lanes(u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// The low `width` bits of x, for a width from 0 to 32.
constexpr u32 low_bits(u32 x, u32 width) { return width < 32 ? x & ((1u << width) - 1) : x; }

constexpr i32 sign_extend(u32 x, u32 width) { return width ? i32(x << (32 - width)) >> (32 - width) : 0; }

constexpr u32 reverse_bits(u32 x) {
  x = (x >> 1 & 0x55555555) | (x & 0x55555555) << 1;
  x = (x >> 2 & 0x33333333) | (x & 0x33333333) << 2;
  x = (x >> 4 & 0x0f0f0f0f) | (x & 0x0f0f0f0f) << 4;
  return x >> 24 | (x >> 8 & 0xff00) | (x & 0xff00) << 8 | x << 24;
}

// The bit searches answer -1 where there is no such bit.
constexpr i32 leading_zeros(auto x) { return x ? std::countl_zero(x) : -1; }
constexpr i32 trailing_zeros(auto x) { return x ? std::countr_zero(x) : -1; }
constexpr i32 leading_signs(i32 x) { return leading_zeros(u32(x ^ (x >> 31))); }

// Plays a card on which v_cvt_pk_norm_u16_f32 does not round to nearest.
inline bool truncates_unorm = false;
// False while launches are only traced, on data that means nothing.
inline bool values_matter = true;

}  // namespace sim
