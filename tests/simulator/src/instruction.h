// An instruction, decoded once and executed many times.
#pragma once

#include <memory>

#include "base.h"

namespace sim {

struct Wave;
struct Sources;
struct Result;

// Places in the scalar file. The last two are ours: a sink for `null`, and the condition bit.
constexpr int kVcc = 106, kTtmp = 108, kM0 = 125, kExec = 126, kNull = 128, kScc = 130;
constexpr int kScalarRegisters = 132;
constexpr int kVectorRegisters = 256;

enum class File : u8 { none, vector, scalar, constant };

// `type` is one letter:
//   u  32 bits             f  fp32          h  fp16, held as fp32 while it is computed on
//   w  unsigned 16 bits    s  signed 16     m  a mask with one bit for each lane
//   q  unsigned 64 bits    Q  signed 64     d  fp64
//   H  a pair of fp16      B  a pair of bf16
struct Operand {
  File file = File::none;
  char type = 'u';
  u16 index = 0;
  u8 count = 1;              // registers
  u8 shift = 0, width = 32;  // the field of the register that is meant
  bool sext = false, neg = false, abs = false;
  bool plain = false;  // a whole vector register, to be used as it lies
  u64 value = 0;

  bool wide() const { return type == 'q' || type == 'Q' || type == 'd'; }
  bool narrow() const { return type == 'h' || type == 'w' || type == 's'; }
};

// One bit for each half of a vector register, then one for each scalar register.
struct RegisterSet {
  static constexpr int kWords = 10;
  u64 words[kWords] = {};

  void add(const Operand& operand);
  std::string first_shared_name(const RegisterSet& other) const;

  bool meets(const RegisterSet& other) const {
    u64 shared = 0;
    for (int i = 0; i < kWords; ++i) shared |= words[i] & other.words[i];
    return shared;
  }
  void operator|=(const RegisterSet& other) {
    for (int i = 0; i < kWords; ++i) words[i] |= other.words[i];
  }
};

enum class Kind : u8 { matrix, vector, lds, global, scalar, wait };
constexpr int kKinds = 6;

// The queues that results come back through. Before gfx12, `lds` and `scalar` share a counter.
enum class Counter : u8 { load, store, lds, scalar, none };
constexpr int kCounters = 4;

// What one instruction did in the current launch, summed over waves.
struct Tally {
  u64 executed = 0, taken = 0, bytes_read = 0, bytes_written = 0, conflicts = 0, misaligned = 0;
};

// Data-parallel primitives: the first source comes from another lane.
struct LaneShuffle {
  static constexpr u8 kNowhere = 0xff;
  u8 from[kLanes];
  u32 enabled = kAllLanes;
  bool zero_if_missing = false, fetch_inactive = false;
};

struct Arithmetic {
  enum class Rest : u8 { keep, zero, sign };  // what becomes of the bits beside a written field
  void (*lanes)(const Sources&, Result&) = nullptr;
  u64 (*scalar)(u64 a, u64 b, u32& scc) = nullptr;
  std::unique_ptr<LaneShuffle> shuffle;
  float scale = 1;
  bool clamp = false;
  Rest rest = Rest::keep;
};

enum class Atomic : u8 {
  none,
  add,
  sub,
  min_i,
  max_i,
  min_u,
  max_u,
  and_,
  or_,
  xor_,
  swap,
  compare_swap,
  inc,
  dec,
  add_f,
  min_f,
  max_f
};

struct Transfer {
  u8 bytes = 4;      // for each lane and address
  u8 addresses = 0;  // for each lane
  bool store = false, sext = false, flat = false, scratch = false;
  bool crossed_lanes = false;  // LDS serves lanes 0 to 3 with 20 to 23, and so on
  Atomic atomic = Atomic::none;
  i32 offset[2] = {};
  mutable u64 last_pattern = 0;  // LDS addresses repeat, so their bank conflicts are remembered
  mutable u32 last_conflicts = 0;
};

struct Instruction {
  void (*run)(Wave&, const Instruction&) = nullptr;
  u32 address = 0, size = 0;
  mutable Tally tally;
  Kind kind = Kind::scalar;
  Counter counter = Counter::none;
  RegisterSet touched, read, written;
  int sources = 0;
  Operand dst, carry, src[3];
  u32 immediate = 0;
  u32 target = 0;  // of a branch
  Arithmetic alu;
  Transfer transfer;
  std::unique_ptr<Instruction> partner;  // the other half of a dual or packed instruction
  std::string text;
  std::string problem;  // why it cannot be executed
};

}  // namespace sim
