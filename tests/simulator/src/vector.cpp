// Fetches the sources of a lane operation and stores its result, with all their modifiers.
#include "vector.h"

#include "lane_ops.h"
#include "wave.h"

namespace sim {
namespace {

alignas(64) constexpr u32 kZeros[kLanes] = {};

struct Scratch {
  alignas(64) u32 low[3][kLanes];
  u32 high[3][kLanes];
};

template <class Function>
void transform(u32* values, Function function) {
  for (int l = 0; l < kLanes; ++l) values[l] = function(values[l]);
}

void flush_subnormals(u32* values) {
  transform(values, [](u32 x) { return as_bits(flush_subnormal(as_float(x))); });
}

void load(const Wave& wave, const Operand& operand, int word, u32* __restrict values) {
  if (operand.file == File::vector) {
    std::memcpy(values, wave.v[operand.index + word], sizeof wave.v[0]);
  } else {
    const u32 value = u32(wave.scalar(operand) >> 32 * word);
    for (int l = 0; l < kLanes; ++l) values[l] = value;
  }
}

void widen(const Wave& wave, const Operand& operand, u32* low, u32* high) {
  if (operand.width < 32) {
    const u32 up = 32 - operand.width - operand.shift, down = 32 - operand.width;
    if (operand.sext) {
      transform(low, [=](u32 x) { return i32(x << up) >> down; });
    } else {
      transform(low, [=](u32 x) { return x << up >> down; });
    }
  }
  switch (operand.type) {
    case 'h':
      transform(low, [](u32 x) { return as_bits(from_f16(x)); });
      break;
    case 'w':
      transform(low, [](u32 x) { return x & 0xffff; });
      break;
    case 's':
      transform(low, [](u32 x) { return i32(x << 16) >> 16; });
      break;
    case 'f':
      if (wave.flush_f32) flush_subnormals(low);
      break;
    case 'm':
      for (int l = 0; l < kLanes; ++l) low[l] = low[l] >> l & 1;
      break;
  }
  if (operand.abs || operand.neg) {
    const u32 sign = operand.type == 'w' ? 0x8000 : 0x80000000;
    const u32 keep = operand.abs ? ~sign : ~0u, flip = operand.neg ? sign : 0;
    transform(operand.wide() ? high : low, [=](u32 x) { return (x & keep) ^ flip; });
  }
}

void finish_floats(const Wave& wave, const Instruction& instruction, Result& result) {
  const Arithmetic& alu = instruction.alu;
  const auto adjust = [scale = alu.scale, clamp = alu.clamp](auto x) {
    x *= scale;
    return !clamp ? x : x > 1 ? 1 : x > 0 ? x : 0;
  };
  const char type = instruction.dst.type;
  if (alu.clamp || alu.scale != 1) {
    if (type != 'd') transform(result.low, [=](u32 x) { return as_bits(adjust(as_float(x))); });
    for (int l = 0; type == 'd' && l < kLanes; ++l) {
      result.put(l, adjust(bit_cast<double>(u64(result.high[l]) << 32 | result.low[l])));
    }
  }
  if (type == 'h') transform(result.low, [](u32 x) { return to_f16(as_float(x)); });
  if (type == 'f' && wave.flush_f32) flush_subnormals(result.low);
}

// Returns the lanes that are to be written.
u32 compute(const Wave& wave, const Instruction& instruction, Result& result) {
  Scratch scratch;
  Sources in{{kZeros, kZeros, kZeros}, {kZeros, kZeros, kZeros}, wave.exec()};
  for (int i = 0; i < instruction.sources; ++i) {
    const Operand& operand = instruction.src[i];
    if (operand.plain && !wave.flush_f32) {
      in.low[i] = wave.v[operand.index];
      if (operand.count > 1) in.high[i] = wave.v[operand.index + 1];
      continue;
    }
    if (i == 0 && instruction.alu.shuffle) {
      in.exec = shuffle_lanes(*instruction.alu.shuffle, in.exec, wave.v[operand.index], scratch.low[0]);
    } else {
      load(wave, operand, 0, scratch.low[i]);
    }
    in.low[i] = scratch.low[i];
    if (operand.wide()) {
      load(wave, operand, 1, scratch.high[i]);
      in.high[i] = scratch.high[i];
    }
    widen(wave, operand, scratch.low[i], scratch.high[i]);
  }
  instruction.alu.lanes(in, result);

  const char type = instruction.dst.type;
  if (type == 'f' || type == 'h' || type == 'd') {
    finish_floats(wave, instruction, result);
  } else if (instruction.alu.clamp) {
    const i32 lowest = type == 's' ? -32768 : 0, highest = lowest + 65535;
    transform(result.low, [=](i32 x) { return x < lowest ? lowest : x > highest ? highest : x; });
  }
  return in.exec;
}

u32 to_mask(const u32* flags) {
  u32 mask = 0;
  for (int l = 0; l < kLanes; ++l) mask |= flags[l] << l;
  return mask;
}

void store(Wave& wave, const Instruction& instruction, Result& result, u32 lanes) {
  const Operand& dst = instruction.dst;
  if (dst.type == 'm') {
    wave.s[dst.index] = to_mask(result.low) & lanes;
    return;
  }
  if (dst.width < 32) {
    const u32 shift = dst.shift, width = dst.width, field = low_bits(~0u, width) << shift;
    const u32 kept = instruction.alu.rest == Arithmetic::Rest::keep ? ~field : 0;
    const u32 taken = instruction.alu.rest == Arithmetic::Rest::sign ? ~0u : field;
    const u32* old = wave.v[dst.index];
    for (int l = 0; l < kLanes; ++l) {
      const u32 value = i32(result.low[l] << (32 - width)) >> (32 - width);
      result.low[l] = (old[l] & kept) | (value << shift & taken);
    }
  }
  wave.set_vector(dst.index, result.low, lanes);
  if (dst.count > 1) wave.set_vector(dst.index + 1, result.high, lanes);
  if (instruction.carry.file == File::scalar) {
    wave.s[instruction.carry.index] = to_mask(result.carry) & lanes;
  }
}

}  // namespace

u32 shuffle_lanes(const LaneShuffle& shuffle, u32 exec, const u32* values, u32* shuffled) {
  const u32 readable = shuffle.fetch_inactive ? kAllLanes : exec;
  u32 from[kLanes], present[kLanes];
  for (int l = 0; l < kLanes; ++l) {
    from[l] = shuffle.from[l] % kLanes;
    present[l] = (shuffle.from[l] != LaneShuffle::kNowhere) & readable >> from[l];
  }
  for (int l = 0; l < kLanes; ++l) shuffled[l] = values[from[l]] & -present[l];
  const u32 found = to_mask(present);
  return exec & shuffle.enabled & (shuffle.zero_if_missing ? kAllLanes : found);
}

void run_vector(Wave& wave, const Instruction& instruction) {
  Result result;
  const u32 lanes = compute(wave, instruction, result);
  store(wave, instruction, result, lanes);
}

void run_row_product(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != kAllLanes || wave.flush_f32) return run_vector(wave, instruction);
  const auto source = [&](int i) { return wave.v[instruction.src[i].index]; };
  const u32 lower = source(0)[instruction.alu.shuffle->from[0]];
  const u32 upper = source(0)[instruction.alu.shuffle->from[16]];
  alignas(64) u32 shared[kLanes];
  for (int l = 0; l < kLanes; ++l) shared[l] = l < 16 ? lower : upper;
  Result result;
  instruction.alu.lanes({{shared, source(1), source(2)}, {kZeros, kZeros, kZeros}, kAllLanes}, result);
  std::memcpy(wave.v[instruction.dst.index], result.low, sizeof result.low);
}

void run_pair(Wave& wave, const Instruction& instruction) {
  Result first, second;
  const u32 lanes = compute(wave, instruction, first);
  compute(wave, *instruction.partner, second);
  store(wave, instruction, first, lanes);
  store(wave, *instruction.partner, second, lanes);
}

void run_uniform(Wave& wave, const Instruction& instruction) {
  Result result;
  compute(wave, instruction, result);
  wave.s[instruction.dst.index] = low_bits(result.low[0], instruction.dst.width);
}

}  // namespace sim
