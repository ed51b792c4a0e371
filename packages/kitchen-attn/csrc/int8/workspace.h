// What Python tells the attention launchers: the problem's size, its tensors and its workspace.
#pragma once

#include <array>
#include <tuple>
#include <vector>

#include "common/view_arguments.h"
#include "int8/args.h"

namespace kitchen::attention {

// batch, query heads, queries, key heads, keys, channels, and D, which is the channels padded.
using Sizes = std::array<int, 7>;

struct Problem {
  int batch;
  Extent q, k;
  int channels, dim;

  Problem(const Sizes& n)
      : batch(n[0]), q{n[1], n[2]}, k{n[3], n[4]}, channels(round_up(n[5], 8)), dim(n[6]) {}
  i64 q_heads() const { return i64(batch) * q.heads; }
  i64 k_heads() const { return i64(batch) * k.heads; }
  std::string kernel(const char* stem) const { return stem + std::to_string(dim); }
};

// The order of SLOTS in kitchen_core/_ops/attn/attention_plan.py, which gives each its size.
// clang-format off
enum Slot {
  kQCodes, kKCodes, kVCodes, kQScales, kKScales, kValueScale, kBias, kValueSums, kApartKeys, kApartScales,
  kApartCodes, kApartValues, kCentre, kCounts, kKeyMeans, kSurvey, kCandidates, kVariance, kDrift, kValueMeans,
  kCentroids, kTailWeights, kApartSets, kLists, kListCounts, kBitmap, kPairCentroids, kPairCodes, kPairScales,
  kFloors, kHistograms, kTokenCounts, kAdmitted, kExtraTiles, kSlots,
};
// clang-format on
static_assert(Survey::kVectors == 13 && sizeof(Candidates) == 404, "attention_plan.py has these sizes");

// One buffer, each slot's offset in it or -1, and tensors that stand in for the first slots.
using WorkspaceArgument = std::tuple<Address, std::array<i64, kSlots>, std::vector<Address>>;

class Workspace {
 public:
  Workspace(const WorkspaceArgument& argument) {
    const auto& [base, offsets, own] = argument;
    for (size_t slot = 0; slot < kSlots; ++slot) {
      slots_[slot] = slot < own.size() ? own[slot] : offsets[slot] < 0 ? Address{} : base + offsets[slot];
    }
  }

  Address operator[](Slot slot) const { return slots_[slot]; }
  Queries queries(Address shifts) const { return {slots_[kQCodes], slots_[kQScales], shifts}; }
  Keys keys() const { return {slots_[kKCodes], slots_[kVCodes], slots_[kKScales], slots_[kBias]}; }
  Statistics statistics(bool drifts) const {
    return {slots_[kCentre], slots_[kVariance], drifts ? slots_[kDrift] : Address{}, slots_[kValueScale],
            slots_[kValueSums]};
  }
  Survey survey() const { return {slots_[kSurvey], slots_[kCandidates]}; }
  Apart apart() const {
    return {slots_[kApartKeys], slots_[kApartScales], slots_[kApartCodes], slots_[kApartValues]};
  }
  Summaries summaries() const {
    return {slots_[kCounts], slots_[kKeyMeans], slots_[kValueMeans], slots_[kCentroids]};
  }

  // Lays `count` tiles out in a slot.
  Keys tiles_in(Slot slot, i64 count, int dim) const {
    const i64 bytes = count * kTile * dim;
    const Address scales = slots_[slot] + 2 * bytes;
    return {slots_[slot], slots_[slot] + bytes, scales, scales + count * kScalesPerTile * 4};
  }

 private:
  std::array<Address, kSlots> slots_;
};

}  // namespace kitchen::attention
