// Wait counters.
#include "wave.h"

namespace sim {
namespace {

constexpr int kFirstScalarBit = 2 * kVectorRegisters;
constexpr u32 kLargestCount = 63;  // a wave stalls rather than let a counter overflow

const char* counter_name(Counter counter, Family family) {
  static constexpr const char* kNames[2][kCounters] = {{"vmcnt", "vscnt", "lgkmcnt", "lgkmcnt"},
                                                       {"loadcnt", "storecnt", "dscnt", "kmcnt"}};
  return kNames[family == Family::gfx12][int(counter)];
}

}  // namespace

void RegisterSet::add(const Operand& operand) {
  const auto set = [this](int bit) { words[bit / 64] |= u64(1) << bit % 64; };
  for (int r = operand.index; r < operand.index + operand.count; ++r) {
    if (operand.file == File::scalar && r < kNull) set(kFirstScalarBit + r);
    if (operand.file == File::vector && operand.shift < 16) set(2 * r);
    if (operand.file == File::vector && operand.shift + operand.width > 16) set(2 * r + 1);
  }
}

std::string RegisterSet::first_shared_name(const RegisterSet& other) const {
  int word = 0;
  while (!(words[word] & other.words[word])) ++word;
  const int bit = 64 * word + std::countr_zero(words[word] & other.words[word]);
  return bit < kFirstScalarBit ? format("v%d", bit / 2) : format("s%d", bit - kFirstScalarBit);
}

void Scoreboard::reset(Family family) {
  family_ = family;
  pending_ = {};
  for (auto& queue : queues_) queue.clear();
}

void Scoreboard::issue(const Instruction& instruction) {
  auto& queue = queues_[int(instruction.counter)];
  queue.push_back(&instruction);
  pending_ |= instruction.written;
  if (queue.size() > kLargestCount) wait(instruction.counter, kLargestCount);
}

void Scoreboard::wait(Counter counter, u32 allowed) {
  auto& queue = queues_[int(counter)];
  // Scalar loads return in any order, so only a count of zero says which have returned.
  if (queue.size() <= allowed || (counter == Counter::scalar && allowed)) return;
  queue.erase(queue.begin(), queue.end() - allowed);
  if (counter == Counter::store) return;
  RegisterSet pending;
  for (Counter other : {Counter::load, Counter::lds, Counter::scalar}) {
    for (const Instruction* instruction : queues_[int(other)]) pending |= instruction->written;
  }
  pending_ = pending;
}

u32 Scoreboard::accesses_in_flight(Counter counter) const {
  u32 count = 0;
  for (const Instruction* entry : queues_[int(counter)]) count += entry->transfer.addresses;
  return count;
}

void Scoreboard::examine(const Instruction& instruction) const {
  for (const auto& queue : queues_) {
    for (const Instruction* earlier : queue) {
      // Two loads may share a destination where the hardware writes them in order.
      const Counter counter = earlier->counter;
      const bool in_order =
          counter == instruction.counter &&
          (counter == Counter::lds || (counter == Counter::load && family_ != Family::gfx12));
      const bool reads = earlier->written.meets(instruction.read);
      if (!reads && (in_order || !earlier->written.meets(instruction.written))) continue;
      const RegisterSet& used = reads ? instruction.read : instruction.written;
      fault("missing wait: %s is %s before %s has covered `%s` at 0x%x",
            earlier->written.first_shared_name(used).c_str(), reads ? "read" : "overwritten",
            counter_name(counter, family_), earlier->text.c_str(), earlier->address);
    }
  }
}

}  // namespace sim
