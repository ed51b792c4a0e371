#include "tracer.h"

#include <algorithm>
#include <utility>

#include "../transfer.h"

namespace sim::timing {
namespace {

// Cohorts are added to the traffic until this many instructions have gone by.
constexpr u64 kTrafficInstructions = 30'000'000;
// A kernel without products may give different jobs to different parts of its grid.
constexpr u64 kPlacesWithoutProducts = 8;

class Tracer : public Executor {
 public:
  Tracer(const Dispatch& dispatch, const RunWorkgroup& run, Trace& trace)
      : dispatch_(dispatch), run_(run), ops_(trace.ops) {}

  u64 instructions = 0;
  bool multiplies = false;

  Workgroup sample(u64 place) {
    Workgroup steps((dispatch_.threads() + kLanes - 1) / kLanes);
    run(place, &steps, nullptr, false);
    return steps;
  }

  // Whether the addresses are the same with products and LDS left out, which is many times quicker.
  bool can_skim(u64 place) {
    const u64 whole = run(place, nullptr, nullptr, false);
    try {
      return run(place, nullptr, nullptr, true) == whole;
    } catch (const Fault&) {
      return false;
    }
  }

  // Answers a checksum of the addresses.
  u64 run(u64 place, Workgroup* steps, Traffic* traffic, bool skim) {
    steps_ = steps, traffic_ = traffic, skim_ = skim, checksum_ = 0;
    std::ranges::fill(phases_, 0);
    std::ranges::fill(nearest_cache_, UINT64_MAX);
    run_(place, *this);
    return checksum_;
  }

  void execute(Wave& wave, const Instruction& instruction) override {
    ++instructions;
    const u16 op = op_of(instruction);
    u32 amount = 0;
    switch (ops_[op].unit) {
      case Unit::global:
        amount = access(wave, instruction);
        break;
      case Unit::scalar_load:
        load_scalar(wave, instruction);
        break;
      case Unit::lds:
        if (!skim_) amount = access_lds(wave, instruction);
        break;
      case Unit::matrix8:
      case Unit::matrix16:
        multiplies = true;
        [[fallthrough]];
      case Unit::wait:
      case Unit::hint:
        if (!skim_) instruction.run(wave, instruction);
        break;
      case Unit::barrier:
      case Unit::barrier_wait:
        ++phases_[wave.index];
        [[fallthrough]];
      default:
        instruction.run(wave, instruction);
    }
    if (steps_) (*steps_)[wave.index].push_back({op, u16(amount)});
  }

 private:
  u16 op_of(const Instruction& instruction) {
    const u32 slot = instruction.address / 4;
    if (slot >= op_at_.size()) op_at_.resize(slot + 1, -1);
    if (op_at_[slot] < 0) {
      if (ops_.size() > UINT16_MAX) fault("the kernel has too many instructions to trace");
      op_at_[slot] = ops_.size();
      ops_.push_back(Op::of(instruction));
    }
    return op_at_[slot];
  }

  // The latest declared, since freed memory is used again.
  const Extent* tensor_at(u64 address) const {
    for (auto tensor = dispatch_.tensors.rbegin(); tensor != dispatch_.tensors.rend(); ++tensor) {
      if (address - tensor->base < tensor->span) return &*tensor;
    }
    return nullptr;
  }

  void load_scalar(Wave& wave, const Instruction& instruction) {
    const u64 address = wave.scalar(instruction.src[0]) + wave.scalar(instruction.src[1]) +
                        i64(instruction.transfer.offset[0]);
    if (!tensor_at(address)) return instruction.run(wave, instruction);
    std::fill_n(wave.s + instruction.dst.index, instruction.dst.count, 0);
  }

  static u32 access_lds(Wave& wave, const Instruction& instruction) {
    const Tally before = instruction.tally;
    instruction.run(wave, instruction);
    const Tally& after = instruction.tally;
    const u64 bytes = after.bytes_read + after.bytes_written - before.bytes_read - before.bytes_written;
    return std::max<u64>((bytes + 127) / 128, 1) + after.conflicts - before.conflicts;
  }

  // Answers the number of requests that go to L2.
  u32 access(Wave& wave, const Instruction& instruction) {
    const u32 lanes = wave.exec();
    if (!lanes) return 0;
    if (instruction.transfer.scratch) return instruction.run(wave, instruction), 0;
    u64 addresses[kLanes];
    find_addresses(wave, instruction, addresses);
    const Extent* tensor = tensor_at(addresses[std::countr_zero(lanes)]);
    if (!tensor) return instruction.run(wave, instruction), 0;  // arguments, tables in the code, or a fault
    if (instruction.dst.file == File::vector) {
      static constexpr u32 kZeros[kLanes] = {};
      for (int r = 0; r < instruction.dst.count; ++r)
        wave.set_vector(instruction.dst.index + r, kZeros, lanes);
    }

    // Each tensor starts at a round address of its own, wherever the host has put it.
    const u64 shift = (u64(tensor - dispatch_.tensors.data()) << 40) - tensor->base;
    const bool stores = instruction.transfer.store || instruction.transfer.atomic != Atomic::none;
    const u32 phase = phases_[wave.index], piece_bits = std::countr_zero(stores ? kRequestBytes : kLineBytes);
    u64 pieces[kLanes], previous = UINT64_MAX;
    u32 count = 0;
    for_lanes(lanes, [&](int l) {
      const u64 piece = (addresses[l] + shift) >> piece_bits;
      if (piece == previous) return;
      previous = piece;
      checksum_ += piece * (phase + 1);
      if (stores ? std::find(pieces, pieces + count, piece) == pieces + count : is_new(piece, phase)) {
        pieces[count++] = piece;
      }
    });
    const u32 each = (1u << piece_bits) / kRequestBytes;
    for (u32 i = 0; traffic_ && i < count; ++i) {
      traffic_->request(phase, (pieces[i] << piece_bits) / kLineBytes, each);
    }
    return count * each;
  }

  // The CU's own cache is credited with the lines that the workgroup has loaded since its last barrier.
  bool is_new(u64 line, u32 phase) {
    u64& slot = nearest_cache_[mixed(line) % std::size(nearest_cache_)];
    const u64 tag = line ^ u64(phase) << 44;
    return std::exchange(slot, tag) != tag;
  }

  const Dispatch& dispatch_;
  const RunWorkgroup& run_;
  std::vector<Op>& ops_;
  std::vector<int> op_at_;
  Workgroup* steps_ = nullptr;
  Traffic* traffic_ = nullptr;
  bool skim_ = false;
  u64 checksum_ = 0;
  u32 phases_[32];
  u64 nearest_cache_[256];
};

u64 length(const Workgroup& workgroup) {
  u64 steps = 0;
  for (const auto& wave : workgroup) steps += wave.size();
  return steps;
}

void take_samples(Tracer& tracer, u64 workgroups, Trace& trace) {
  auto& samples = trace.samples;
  // Odd fractions of the grid, so that the samples do not all fall on the first tile of a row.
  for (u64 part : {29, 47, 61}) samples.push_back(tracer.sample(workgroups * part / 101));
  if (tracer.multiplies) {
    // The median is unlikely to be a tile at an edge.
    std::ranges::sort(samples, {}, length);
    samples = {samples[1]};
  } else {
    samples.clear();
    for (u64 i = 0; i < kPlacesWithoutProducts; ++i) {
      samples.push_back(tracer.sample(workgroups * (2 * i + 1) / (2 * kPlacesWithoutProducts)));
    }
  }
  Summary& summary = trace.summary;
  for (const Workgroup& sample : samples) {
    for (const auto& wave : sample) {
      for (const Step step : wave) {
        const Unit unit = trace.ops[step.op].unit;
        summary.matrix += unit <= Unit::matrix16;
        summary.vector += unit == Unit::vector || unit == Unit::transcendental;
      }
    }
    summary.instructions += length(sample);
  }
  for (double* sum : {&summary.matrix, &summary.vector, &summary.instructions}) *sum /= samples.size();
}

void follow_addresses(Tracer& tracer, u64 workgroups, const Caches& caches, Trace& trace) {
  Traffic traffic(caches);
  const u64 parts = tracer.multiplies ? 1 : kPlacesWithoutProducts;
  const u64 cohorts = (workgroups + caches.wgps - 1) / caches.wgps;
  const u64 budget = tracer.multiplies ? kTrafficInstructions : kTrafficInstructions / 10 / parts;
  const bool skim = tracer.multiplies && tracer.can_skim(workgroups * 47 / 101);
  for (u64 part = 0; part < parts; ++part) {
    const u64 limit = tracer.instructions + budget, last = cohorts * (part + 1) / parts;
    for (u64 cohort = cohorts * part / parts; cohort < last && tracer.instructions < limit; ++cohort) {
      const u64 begin = cohort * caches.wgps, end = std::min(begin + caches.wgps, workgroups);
      for (u64 place = begin; place < end; ++place) tracer.run(place, nullptr, &traffic, skim);
      traffic.end_cohort(end - begin);
    }
  }
  traffic.summarize(trace);
}

}  // namespace

Trace trace(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch, const Caches& caches,
            std::vector<const Instruction*>& executed) {
  Trace trace;
  run_chosen(code, kernel, dispatch, executed, [&](const RunWorkgroup& run) {
    Tracer tracer(dispatch, run, trace);
    take_samples(tracer, dispatch.workgroups(), trace);
    follow_addresses(tracer, dispatch.workgroups(), caches, trace);
  });
  return trace;
}

}  // namespace sim::timing
