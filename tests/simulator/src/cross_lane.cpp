// Instructions that move values between lanes or registers, other than through DPP.
#include "syntax.h"
#include "vector.h"
#include "wave.h"

namespace sim {
namespace {

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
  wave.s[instruction.dst.index] = wave.v[instruction.src[0].index][lane];
}

void read_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.scalar(instruction.src[1]) % kLanes;
  wave.s[instruction.dst.index] = wave.v[instruction.src[0].index][lane];
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const int lane = wave.scalar(instruction.src[1]) % kLanes;
  wave.v[instruction.dst.index][lane] = wave.scalar(instruction.src[0]);
}

void move_shuffled(Wave& wave, const Instruction& instruction, const LaneShuffle& shuffle,
                   const Operand& source) {
  u32 values[kLanes];
  const u32 lanes = shuffle_lanes(shuffle, wave.exec(), wave.v[source.index], values);
  wave.set_vector(instruction.dst.index, values, lanes);
}

// Each lane picks from its own row of 16 or, with kOtherRow of 16, from the other row.
template <int kOtherRow>
void permute_rows(Wave& wave, const Instruction& instruction) {
  const Operand* src = instruction.src;
  const u64 picks = wave.scalar(src[2]) << 32 | wave.scalar(src[1]);
  LaneShuffle shuffle;
  shuffle.fetch_inactive = instruction.immediate & 1;
  shuffle.zero_if_missing = instruction.immediate & 2;
  for (int l = 0; l < kLanes; ++l) {
    const u32 pick = src[1].file == File::vector ? wave.v[src[1].index][l] : picks >> 4 * (l & 15);
    shuffle.from[l] = ((l & 16) ^ kOtherRow) | (pick & 15);
  }
  move_shuffled(wave, instruction, shuffle, src[0]);
}

void swizzle(Wave& wave, const Instruction& instruction) {
  const u32 pattern = instruction.immediate;
  LaneShuffle shuffle;
  shuffle.zero_if_missing = true;
  for (int l = 0; l < kLanes; ++l) {
    shuffle.from[l] = pattern & 0x8000 ? (l & ~3) | (pattern >> 2 * (l & 3) & 3)
                                       : (((l & pattern) | pattern >> 5) ^ pattern >> 10) & 31;
  }
  move_shuffled(wave, instruction, shuffle, instruction.src[0]);
  wave.scoreboard.issue(instruction);
}

int addressed_lane(const Wave& wave, const Instruction& instruction, int lane) {
  return (wave.v[instruction.src[0].index][lane] + instruction.immediate) / 4 % kLanes;
}

void gather(Wave& wave, const Instruction& instruction) {
  LaneShuffle shuffle;
  shuffle.zero_if_missing = true;
  for (int l = 0; l < kLanes; ++l) shuffle.from[l] = addressed_lane(wave, instruction, l);
  move_shuffled(wave, instruction, shuffle, instruction.src[1]);
  wave.scoreboard.issue(instruction);
}

void scatter(Wave& wave, const Instruction& instruction) {
  u32 values[kLanes] = {};
  for_lanes(wave.exec(), [&](int l) {
    values[addressed_lane(wave, instruction, l)] = wave.v[instruction.src[1].index][l];
  });
  wave.set_vector(instruction.dst.index, values, wave.exec());
  wave.scoreboard.issue(instruction);
}

void swap(Wave& wave, const Instruction& instruction) {
  const Operand &a = instruction.dst, &b = instruction.src[0];
  for_lanes(wave.exec(), [&](int l) {
    u32 &x = wave.v[a.index][l], &y = wave.v[b.index][l];
    const u32 difference = low_bits(x >> a.shift ^ y >> b.shift, a.width);
    x ^= difference << a.shift;
    y ^= difference << b.shift;
  });
}

// M0 is added to the number of the source register, or of the destination.
template <bool kSource>
void move_relative(Wave& wave, const Instruction& instruction) {
  Operand from = instruction.src[0], to = instruction.dst;
  Operand& indexed = kSource ? from : to;
  const u32 limit = indexed.file == File::vector ? kVectorRegisters : kVcc;
  if (wave.s[kM0] >= limit - indexed.index) fault("register index %u is out of range", wave.s[kM0]);
  indexed.index += wave.s[kM0];
  if (to.file == File::scalar) return wave.set_scalar(to, wave.scalar(from));
  for_lanes(wave.exec(), [&](int l) {
    wave.v[to.index][l] = from.file == File::vector ? wave.v[from.index][l] : wave.scalar(from);
  });
}

constexpr struct {
  std::string_view name;
  void (*run)(Wave&, const Instruction&);
} kMoves[] = {{"v_readfirstlane_b32", read_first_lane},
              {"v_readlane_b32", read_lane},
              {"v_writelane_b32", write_lane},
              {"v_permlane16_b32", permute_rows<0>},
              {"v_permlanex16_b32", permute_rows<16>},
              {"v_permlane16_var_b32", permute_rows<0>},
              {"v_permlanex16_var_b32", permute_rows<16>},
              {"v_swap_b32", swap},
              {"v_swap_b16", swap},
              {"v_movrels_b32", move_relative<true>},
              {"v_movreld_b32", move_relative<false>},
              {"s_movrels_b32", move_relative<true>},
              {"s_movreld_b32", move_relative<false>},
              {"ds_swizzle_b32", swizzle},
              {"ds_bpermute_b32", gather},
              {"ds_permute_b32", scatter}};

}  // namespace

bool bind_cross_lane(Syntax& syntax, Instruction& instruction) {
  for (const auto& [name, run] : kMoves) {
    if (name != syntax.name) continue;
    instruction.run = run;
    instruction.kind = name[0] == 's' ? Kind::scalar : Kind::vector;
    instruction.dst = syntax.operand(0);
    for (std::size_t i = 1; i < syntax.operands.size(); ++i) {
      instruction.src[i - 1] = syntax.operand(i);
    }
    if (name.starts_with("v_permlane")) instruction.immediate = syntax.bits("op_sel");
    if (name.starts_with("ds_")) {
      instruction.kind = Kind::lds;
      instruction.counter = Counter::lds;
      instruction.immediate = syntax.word & 0xffff;
      const bool rotates_or_ffts = run == swizzle && instruction.immediate >= 0xc000;
      if (!rotates_or_ffts) syntax.flag("offset");
    }
    return true;
  }
  return false;
}

}  // namespace sim
