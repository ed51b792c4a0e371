// Branches, waits, barriers and the end of a wave.
#include "global_memory.h"
#include "lds.h"
#include "syntax.h"
#include "wave.h"

namespace sim {
namespace {

using Run = void (*)(Wave&, const Instruction&);

// These tune timing, caches or hazards between ALU instructions, none of which is modelled.
constexpr std::string_view kTimingOnly[] = {
    "s_nop",           "s_delay_alu",      "s_clause",       "s_waitcnt_depctr",
    "s_wait_alu",      "s_setprio",        "s_sleep",        "s_inst_prefetch",
    "s_wait_expcnt",   "s_wait_samplecnt", "s_wait_bvhcnt",  "s_set_inst_prefetch_distance",
    "v_nop",           "buffer_gl0_inv",   "buffer_gl1_inv", "s_dcache_inv",
    "s_prefetch_data", "s_code_end"};

template <int kRegister, bool kIfSet>
void branch(Wave& wave, const Instruction& instruction) {
  if (kRegister != kNull && bool(wave.s[kRegister]) != kIfSet) return;
  wave.pc = instruction.target;
  ++instruction.tally.taken;
}

void jump(Wave& wave, const Instruction& instruction) {
  const u64 to = wave.scalar(instruction.src[0]);
  wave.set_scalar(instruction.dst, wave.image + wave.pc);
  wave.pc = u32(to - wave.image);
}

// `immediate` has a byte for each counter: how many of its instructions may stay in flight.
void wait(Wave& wave, const Instruction& instruction) {
  for (int counter = 0; counter < kCounters; ++counter) {
    const u32 allowed = instruction.immediate >> 8 * counter & 0xff;
    if (allowed != 0xff) wave.scoreboard.wait(Counter(counter), allowed);
  }
}

bool bind_wait(const Syntax& syntax, Instruction& instruction) {
  const std::string& name = syntax.name;
  const u32 field = syntax.word & 0xffff;
  u32 load = 0xff, store = 0xff, lds = 0xff, scalar = 0xff;
  if (name == "s_waitcnt" && syntax.family == Family::gfx10) {
    load = (field & 15) | (field >> 14) << 4;
    lds = scalar = field >> 8 & 63;
  } else if (name == "s_waitcnt" && syntax.family == Family::gfx11) {
    load = field >> 10;
    lds = scalar = field >> 4 & 63;
  } else if (name == "s_wait_storecnt" || (name == "s_waitcnt_vscnt" && syntax.operands[0] == "null")) {
    store = field & 63;
  } else if (name == "s_wait_loadcnt") {
    load = field & 63;
  } else if (name == "s_wait_dscnt") {
    lds = field & 63;
  } else if (name == "s_wait_kmcnt") {
    scalar = field & 31;
  } else if (name == "s_wait_loadcnt_dscnt") {
    load = field >> 8 & 63, lds = field & 63;
  } else if (name == "s_wait_storecnt_dscnt") {
    store = field >> 8 & 63, lds = field & 63;
  } else {
    return false;
  }
  instruction.immediate = load | store << 8 | lds << 16 | scalar << 24;
  instruction.run = wait;
  return true;
}

void signal_barrier(Wave& wave, const Instruction&) {
  if (wave.signalled) fault("barrier fault: the wave signals twice without waiting");
  wave.signalled = true;
  wave.lds->arrive(wave);
  wave.memory->arrive(wave);
}

void wait_at_barrier(Wave& wave, const Instruction&) {
  if (!wave.signalled) fault("barrier deadlock: the wave waits for a barrier it has not signalled");
  wave.state = Wave::State::at_barrier;
}

void barrier(Wave& wave, const Instruction& instruction) {
  signal_barrier(wave, instruction);
  wait_at_barrier(wave, instruction);
}

Run find_branch(const std::string& name) {
  if (name == "s_branch") return branch<kNull, true>;
  if (name == "s_cbranch_scc0") return branch<kScc, false>;
  if (name == "s_cbranch_scc1") return branch<kScc, true>;
  if (name == "s_cbranch_vccz") return branch<kVcc, false>;
  if (name == "s_cbranch_vccnz") return branch<kVcc, true>;
  if (name == "s_cbranch_execz") return branch<kExec, false>;
  if (name == "s_cbranch_execnz") return branch<kExec, true>;
  return nullptr;
}

bool bind_synchronisation(const Syntax& syntax, Instruction& instruction) {
  const std::string& name = syntax.name;
  const std::string first = syntax.operands.empty() ? "" : syntax.operands[0];
  const Run nothing = [](Wave&, const Instruction&) {};
  for (std::string_view other : kTimingOnly) {
    if (name == other) instruction.run = nothing;
  }
  if (first == "sendmsg(MSG_DEALLOC_VGPRS)") instruction.run = nothing;
  if (name == "s_barrier") instruction.run = barrier;
  if (name == "s_barrier_signal" && first == "-1") instruction.run = signal_barrier;
  if (name == "s_barrier_wait" && u16(syntax.word) == 0xffff) instruction.run = wait_at_barrier;
  if (name == "global_inv" || name == "global_wb") {
    // Cache control takes a place in the queue of loads or of stores.
    instruction.counter = name == "global_inv" ? Counter::load : Counter::store;
    instruction.run = [](Wave& wave, const Instruction& self) { wave.scoreboard.issue(self); };
  }
  return instruction.run || bind_wait(syntax, instruction);
}

}  // namespace

bool bind_control(Syntax& syntax, Instruction& instruction) {
  const std::string& name = syntax.name;
  instruction.kind = Kind::scalar;
  if (bind_synchronisation(syntax, instruction)) {
    instruction.kind = Kind::wait;
    syntax.ignore_the_rest();
  } else if ((instruction.run = find_branch(name))) {
    instruction.target = instruction.address + 4 + 4 * i16(syntax.word);
    if (name.starts_with("s_cbranch_vcc")) instruction.src[0] = scalar_register(kVcc);
  } else if (name == "s_setpc_b64" || name == "s_swappc_b64") {
    const bool links = name == "s_swappc_b64";
    instruction.dst = links ? syntax.operand(0, 'q') : scalar_register(kNull);
    instruction.src[0] = syntax.operand(links, 'q');
    instruction.run = jump;
  } else if (name == "s_getpc_b64") {
    instruction.dst = syntax.operand(0, 'q');
    instruction.run = [](Wave& wave, const Instruction& self) {
      wave.set_scalar(self.dst, wave.image + wave.pc);
    };
  } else if (name == "s_denorm_mode") {
    instruction.immediate = syntax.word & 3;
    instruction.run = [](Wave& wave, const Instruction& self) { wave.flush_f32 = self.immediate != 3; };
  } else if (name == "s_endpgm") {
    instruction.run = [](Wave& wave, const Instruction&) { wave.state = Wave::State::ended; };
  } else if (name == "s_trap" || name == "s_sethalt") {
    instruction.run = [](Wave&, const Instruction&) { fault("the kernel trapped"); };
  }
  return instruction.run;
}

}  // namespace sim
