#include "dispatch.h"

#include "lds.h"

namespace sim {
namespace {

// The HSA packet, which a kernel may read its own launch from.
struct Packet {
  u16 header, dimensions, block[3], reserved0;
  u32 work_items[3], scratch_bytes, lds_bytes;
  u64 kernel, kernarg, reserved1, signal;
};

Extent read_only(const char* name, const void* base, u64 bytes) {
  return {name, reinterpret_cast<u64>(base), bytes, bytes, {}, false};
}

u64 hidden_argument(const std::string& kind, const Dispatch& dispatch) {
  const int axis = kind.back() - 'x';
  if (kind.starts_with("hidden_block_count_")) return dispatch.grid[axis];
  if (kind.starts_with("hidden_group_size_")) return dispatch.block[axis];
  if (kind == "hidden_grid_dims") return 3;
  if (kind == "hidden_dynamic_lds_size") return dispatch.dynamic_lds_bytes;
  return 0;
}

std::vector<u8> pack_arguments(const Kernel& kernel, const Dispatch& dispatch) {
  // The compiler may widen a load of the last arguments.
  std::vector<u8> bytes(kernel.descriptor.kernarg_bytes + 64);
  void** parameter = dispatch.parameters;
  for (const auto& [kind, offset, size] : kernel.arguments) {
    if (!kind.starts_with("hidden_")) {
      if (!parameter) fault("the kernel has parameters, and none were given");
      std::memcpy(&bytes[offset], *parameter++, size);
    } else if (size <= 8) {
      const u64 value = hidden_argument(kind, dispatch);
      std::memcpy(&bytes[offset], &value, size);
    }
  }
  return bytes;
}

class Grid {
 public:
  Grid(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
       std::vector<const Instruction*>& executed)
      : code_(code),
        kernel_(kernel),
        dispatch_(dispatch),
        executed_(executed),
        arguments_(pack_arguments(kernel, dispatch)),
        memory_(extents()),
        wave_count_((dispatch.threads() + kLanes - 1) / kLanes),
        waves_(new Wave[wave_count_]),
        lds_(new Lds) {
    packet_.dimensions = 3;
    packet_.lds_bytes = kernel.descriptor.lds_bytes + dispatch.dynamic_lds_bytes;
    for (int axis = 0; axis < 3; ++axis) {
      packet_.block[axis] = dispatch.block[axis];
      packet_.work_items[axis] = dispatch.grid[axis] * dispatch.block[axis];
    }
  }

  void run_workgroup(const u32 (&id)[3], Executor* executor = nullptr) {
    lds_->checks_races = !executor;
    lds_->begin_workgroup(packet_.lds_bytes, wave_count_);
    memory_.begin_workgroup(wave_count_);
    for (int w = 0; w < wave_count_; ++w) start(waves_[w], w, id);
    budget_ = dispatch_.instruction_limit;
    // A wave that has ended no longer counts at a barrier, as on the hardware.
    for (int phase = 0;; ++phase) {
      bool waiting = false;
      for (int turn = 0; turn < wave_count_; ++turn) {
        // The order alternates, so that a kernel cannot pass by counting on one.
        Wave& wave = waves_[(phase + id[0]) % 2 ? wave_count_ - 1 - turn : turn];
        if (wave.state == Wave::State::ended) continue;
        run_to_barrier(wave, id, executor);
        waiting |= wave.state == Wave::State::at_barrier;
      }
      if (!waiting) return;
      lds_->next_phase();
      memory_.next_phase();
    }
  }

 private:
  std::vector<Extent> extents() const {
    std::vector<Extent> all = dispatch_.tensors;
    all.push_back(read_only("the kernel's arguments", arguments_.data(), arguments_.size()));
    all.push_back(read_only("the dispatch packet", &packet_, sizeof packet_));
    all.push_back(read_only("the code object", code_.image.data(), code_.image.size()));
    return all;
  }

  void start(Wave& wave, int index, const u32 (&id)[3]) {
    const KernelDescriptor& descriptor = kernel_.descriptor;
    const u32 allocated = 8 * ((descriptor.resources1 & 63) + 1);
    for (u32 r = 0; r < allocated && r < kVectorRegisters; ++r) {
      for (u32& lane : wave.v[r]) lane = kPoison;
    }
    for (u32& r : wave.s) r = kPoison;
    wave.scratch.resize(descriptor.scratch_bytes * kLanes);
    wave.pc = kernel_.entry;
    wave.state = Wave::State::running;
    wave.flush_f32 = (descriptor.resources1 >> 16 & 3) != 3;
    wave.index = index;
    wave.image = reinterpret_cast<u64>(code_.image.data());
    wave.scoreboard.reset(code_.family);
    wave.lds = lds_.get();
    wave.memory = &memory_;
    wave.s[kScc] = wave.s[kExec + 1] = 0;
    wave.s[kExec] = low_bits(kAllLanes, dispatch_.threads() - kLanes * index);
    set_scalar_inputs(wave, id);
    set_thread_ids(wave);
  }

  void set_scalar_inputs(Wave& wave, const u32 (&id)[3]) const {
    const KernelDescriptor& descriptor = kernel_.descriptor;
    u32 next = descriptor.properties & 1 ? 4 : 0;  // the scratch buffer comes first
    // Then the packet, the queue and the arguments, each if its bit is set.
    const void* pointers[] = {&packet_, nullptr, arguments_.data()};
    for (int i = 0; i < 3; ++i) {
      if (!(descriptor.properties >> (1 + i) & 1)) continue;
      std::memcpy(&wave.s[next], &pointers[i], sizeof pointers[i]);
      next += 2;
    }
    if (code_.family == Family::gfx12) {
      wave.s[kTtmp + 9] = id[0];
      wave.s[kTtmp + 7] = id[1] | id[2] << 16;
      wave.s[kTtmp + 8] = wave.index << 25;
      return;
    }
    next = descriptor.resources2 >> 1 & 31;
    for (int axis = 0; axis < 3; ++axis) {
      if (descriptor.resources2 >> (7 + axis) & 1) wave.s[next++] = id[axis];
    }
  }

  void set_thread_ids(Wave& wave) const {
    const u32* block = dispatch_.block;
    const u32 axes = (kernel_.descriptor.resources2 >> 11 & 3) + 1;
    const bool flat = block[1] * block[2] == 1;
    for_lanes(wave.exec(), [&](int l) {
      const u32 thread = kLanes * wave.index + l, row = flat ? 0 : thread / block[0];
      const u32 id[] = {thread - row * block[0], flat ? 0 : row % block[1], flat ? 0 : row / block[1]};
      wave.v[0][l] = 0;
      for (u32 axis = 0; axis < axes && axis < 3; ++axis) {
        if (code_.family == Family::gfx10) {
          wave.v[axis][l] = id[axis];
        } else {
          wave.v[0][l] |= id[axis] << 10 * axis;
        }
      }
    });
  }

  void run_to_barrier(Wave& wave, const u32 (&id)[3], Executor* executor) {
    const Instruction* instruction = nullptr;
    wave.state = Wave::State::running;
    wave.signalled = false;
    u64 budget = budget_;
    try {
      while (wave.state == Wave::State::running) {
        instruction = &code_.at(wave.pc);
        if (!instruction->tally.executed++) executed_.push_back(instruction);
        if (!budget--) {
          fault("endless loop: the workgroup has run %llu instructions",
                (unsigned long long)dispatch_.instruction_limit);
        }
        wave.pc += instruction->size;
        if (executor) {
          executor->execute(wave, *instruction);
          continue;
        }
        if (instruction->kind != Kind::wait) wave.scoreboard.check(*instruction);
        instruction->run(wave, *instruction);
      }
      budget_ = budget;
    } catch (const Fault& error) {
      fault("%s [kernel %s for %s, workgroup (%u, %u, %u), wave %d, `%s` at 0x%x]", error.message.c_str(),
            kernel_.name.c_str(), code_.target.c_str(), id[0], id[1], id[2], wave.index,
            instruction ? instruction->text.c_str() : "", instruction ? instruction->address : wave.pc);
    }
  }

  CodeObject& code_;
  const Kernel& kernel_;
  const Dispatch& dispatch_;
  std::vector<const Instruction*>& executed_;
  Packet packet_{};
  std::vector<u8> arguments_;
  GlobalMemory memory_;
  int wave_count_;
  std::unique_ptr<Wave[]> waves_;
  std::unique_ptr<Lds> lds_;
  u64 budget_ = 0;
};

void require_simulated(const Kernel& kernel) {
  const char* name = kernel.name.c_str();
  const KernelDescriptor& descriptor = kernel.descriptor;
  if (!(descriptor.properties >> 10 & 1)) fault("kernel %s is not built for wave32", name);
  if ((descriptor.resources1 >> 12 & 0xcf) != 0xc0) {
    fault("kernel %s rounds other than to nearest, or flushes fp16 subnormals, which is not simulated", name);
  }
}

}  // namespace

void run_chosen(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
                std::vector<const Instruction*>& executed,
                const std::function<void(const RunWorkgroup&)>& choose) {
  require_simulated(kernel);
  Grid grid(code, kernel, dispatch, executed);
  const u64 x = dispatch.grid[0], y = dispatch.grid[1];
  choose([&](u64 place, Executor& executor) {
    grid.run_workgroup({u32(place % x), u32(place / x % y), u32(place / x / y)}, &executor);
  });
}

void run_grid(CodeObject& code, const Kernel& kernel, const Dispatch& dispatch,
              std::vector<const Instruction*>& executed) {
  require_simulated(kernel);
  if (kernel.descriptor.scratch_bytes) {
    fault("kernel %s for %s uses %u bytes of scratch memory, which is not simulated", kernel.name.c_str(),
          code.target.c_str(), kernel.descriptor.scratch_bytes);
  }
  Grid grid(code, kernel, dispatch, executed);
  // Even places first, so that a workgroup which reads what a neighbour on either side stores is found out.
  const auto in_turn = [&](int axis, auto visit) {
    for (u32 first : {0, 1}) {
      for (u32 place = first; place < dispatch.grid[axis]; place += 2) visit(place);
    }
  };
  in_turn(2, [&](u32 z) {
    in_turn(1, [&](u32 y) { in_turn(0, [&](u32 x) { grid.run_workgroup({x, y, z}); }); });
  });
}

}  // namespace sim
