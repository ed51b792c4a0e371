// The arithmetic of vector instructions, apart from where operands come from and results go.
//
// Sources arrive widened: fp16 as fp32, 16-bit integers as 32-bit ones. So one loop serves an
// operation's plain, packed, dual, DPP, SDWA and scalar forms.
#pragma once

#include <span>
#include <string_view>

#include "formats.h"

namespace sim {

struct Sources {
  const u32* low[3];
  const u32* high[3];
  u32 exec;

  template <class T>
  T get(int source, int lane) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(u64(high[source][lane]) << 32 | low[source][lane]);
    } else {
      return bit_cast<T>(low[source][lane]);
    }
  }
};

template <class T>
struct Carrying {
  T value;
  bool carry;
};

struct Result {
  alignas(64) u32 low[kLanes];
  u32 high[kLanes];
  u32 carry[kLanes];

  template <class T>
  void put(int lane, T value) {
    if constexpr (sizeof(T) == 8) {
      low[lane] = u32(bit_cast<u64>(value));
      high[lane] = u32(bit_cast<u64>(value) >> 32);
    } else {
      low[lane] = bit_cast<u32>(value);
    }
  }
  template <class T>
  void put(int lane, Carrying<T> result) {
    put(lane, result.value);
    carry[lane] = result.carry;
  }
};

struct LaneOp {
  std::string_view name;   // as on gfx11, without `v_`; " clamp" marks a saturating twin
  std::string_view types;  // see Operand; "uc:uum" has a result, a carry and three sources
  void (*apply)(const Sources&, Result&);
};

// The expression sees the sources as a, b and c of type T, and any other view through `in`.
#define LANE_OP(name, types, T, ...)                                    \
  {name, types, [](const Sources& sources, Result& __restrict result) { \
     const Sources in = sources;                                        \
     for (int lane = 0; lane < kLanes; ++lane) {                        \
       [[maybe_unused]] const T a = in.get<T>(0, lane);                 \
       [[maybe_unused]] const T b = in.get<T>(1, lane);                 \
       [[maybe_unused]] const T c = in.get<T>(2, lane);                 \
       result.put(lane, __VA_ARGS__);                                   \
     }                                                                  \
   }}

// A comparison's third source says which of these outcomes count as true.
constexpr u32 kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8;

template <class T>
u32 compare(T a, T b, u32 accepted) {
  return ((a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered) & accepted) != 0;
}

std::span<const LaneOp> integer_ops();
std::span<const LaneOp> float_ops();

}  // namespace sim
