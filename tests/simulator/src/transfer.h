// What loads, stores and atomics have in common, whichever memory they reach.
#pragma once

#include "wave.h"

namespace sim {

// Reads the end of a mnemonic, such as `d16_hi_b16`, `ushort` or `b128`, and narrows `data` to
// the part of its register that is moved. Answers false for an unknown one.
bool parse_width(std::string name, Transfer& transfer, Operand& data);

// The same for an atomic, such as `max_u32` or `umax`.
bool parse_atomic(std::string name, Transfer& transfer);

// The address of each lane of a global or flat instruction.
void find_addresses(const Wave& wave, const Instruction& instruction, u64* __restrict addresses);

// These move the given lanes between `base + offsets[lane]` and registers from `first` on.
void load_lanes(Wave&, const Instruction&, int first, u32 lanes, u64 base, const u64* offsets);
void store_lanes(const Wave&, const Instruction&, const Operand& data, u32 lanes, u64 base,
                 const u64* offsets);
void update_lanes(Wave&, const Instruction&, int value, int expected, u32 lanes, u64 base,
                  const u64* offsets);

// Calls `function.operator()<bytes>()`, so that each width gets a loop of its own.
template <class Function>
void with_width(int bytes, Function function) {
  switch (bytes) {
    case 1:
      return function.template operator()<1>();
    case 2:
      return function.template operator()<2>();
    case 4:
      return function.template operator()<4>();
    case 8:
      return function.template operator()<8>();
    case 12:
      return function.template operator()<12>();
    default:
      return function.template operator()<16>();
  }
}

constexpr u32 natural_alignment(u32 bytes) { return bytes == 12 ? 16 : bytes; }

}  // namespace sim
