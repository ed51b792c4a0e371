#include "replay.h"

#include <algorithm>
#include <list>

namespace sim::timing {
namespace {

constexpr double kNever = 1e300;
constexpr double kVectorLatency = 5, kScalarLatency = 2;
constexpr double kTranscendentalCycles = 4, kTranscendentalLatency = 10;
constexpr double kMatrixLatency = 19;  // after its own cycles
constexpr int kSimds = 4;

struct Group;

struct Player {
  Group* group;
  int simd;
  const Step *step, *end;
  double time;             // before which it issues nothing
  double ready = kNever;   // when its next instruction has its operands; never, at a barrier
  Unit unit = Unit::hint;  // of that instruction
  u32 phase = 0;
  bool waiting = false, signalled = false;
  double registers[kVectorRegisters + kNull] = {};
  // When each of the last 64 instructions under a counter is complete. They complete in order.
  double complete[kCounters][64] = {};
  u32 issued[kCounters] = {};

  double all_but(int counter, u32 allowed) const {
    return allowed < 64 ? complete[counter][(issued[counter] - 1 - allowed) % 64] : 0;
  }
  void completes(Counter counter, double at) {
    const int c = int(counter);
    at = std::max(at, all_but(c, 0));
    complete[c][issued[c]++ % 64] = at;
  }
};

struct Group {
  std::vector<Player> waves;
  u32 alive = 0, arrived = 0, opened = 0;  // `opened` counts barriers
  double last_arrival = 0, opened_at = 0, ended_at = 0, slice_free = 0;
};

struct Simd {
  std::vector<Player*> waves;  // the oldest first, which has priority
  double vector_free = 0, transcendental_free = 0;
  Player* next = nullptr;
  double next_at = kNever;
  bool stale = true;

  void choose() {
    next_at = kNever, stale = false;
    for (Player* wave : waves) {
      double at = wave->ready;
      if (wave->unit <= Unit::transcendental) at = std::max(at, vector_free);
      if (wave->unit == Unit::transcendental) at = std::max(at, transcendental_free);
      if (at < next_at) next_at = at, next = wave;
    }
  }
};

class Wgp {
 public:
  Wgp(const Trace& trace, const Costs& costs, u32 workgroups)
      : trace_(trace), costs_(costs), workgroups_(workgroups) {}

  double run(u32 resident) {
    for (u32 i = 0; i < resident; ++i) start(0);
    for (;;) {
      Simd* first = simds_;
      for (Simd& simd : simds_) {
        if (simd.stale) simd.choose();
        if (simd.next_at < first->next_at) first = &simd;
      }
      if (first->next_at == kNever) return ended_at_;
      first->stale = true;
      issue(*first->next, *first, first->next_at);
    }
  }

 private:
  void start(double now) {
    if (started_ == workgroups_) return;
    const Workgroup& steps = trace_.samples[started_++ % trace_.samples.size()];
    Group& group = groups_.emplace_back();
    group.alive = steps.size();
    group.waves.reserve(steps.size());
    for (const auto& wave : steps) {
      // Each wave goes to the SIMD that holds the fewest.
      Simd* simd = std::ranges::min_element(simds_, {}, [](const Simd& s) { return s.waves.size(); });
      group.waves.push_back({&group, int(simd - simds_), wave.data(), wave.data() + wave.size(), now});
      simd->waves.push_back(&group.waves.back());
    }
    for (Player& wave : group.waves) advance(wave);
  }

  // Passes what needs no shared unit, up to an instruction that does, a closed barrier or the end.
  void advance(Player& wave) {
    simds_[wave.simd].stale = true;
    for (; wave.step != wave.end; ++wave.step) {
      const Op& op = trace_.ops[wave.step->op];
      for (int i = 0; i < op.read_count; ++i) wave.time = std::max(wave.time, wave.registers[op.read[i]]);
      switch (op.unit) {
        case Unit::hint:
          if (op.counter != Counter::none) wave.completes(op.counter, wave.time);
          break;
        case Unit::scalar:
          write(wave, op, wave.time++ + kScalarLatency);
          break;
        case Unit::scalar_load:
          wave.completes(op.counter, wave.time++ + costs_.lds_latency);
          break;
        case Unit::wait:
          for (int c = 0; c < kCounters; ++c) {
            wave.time = std::max(wave.time, wave.all_but(c, op.allowed >> 8 * c & 0xff));
          }
          break;
        case Unit::signal:
        case Unit::barrier:
        case Unit::barrier_wait:
          if (!passes_barrier(wave, op.unit)) return void(wave.ready = kNever);
          break;
        default:
          wave.ready = wave.time, wave.unit = op.unit;
          return;
      }
    }
    wave.ready = wave.time, wave.unit = Unit::hint;
  }

  bool passes_barrier(Player& wave, Unit unit) {
    Group& group = *wave.group;
    if (!wave.signalled) {
      wave.signalled = true;
      ++group.arrived;
      group.last_arrival = std::max(group.last_arrival, ++wave.time);
      open_barrier(group);
    }
    if (unit == Unit::signal) return true;
    if ((wave.waiting = group.opened == wave.phase)) return false;
    wave.time = std::max(wave.time, group.opened_at) + 1;
    wave.signalled = false;
    ++wave.phase;
    return true;
  }

  void open_barrier(Group& group) {
    if (!group.arrived || group.arrived < group.alive) return;
    group.arrived = 0, group.opened_at = group.last_arrival;
    ++group.opened;
    for (Player& wave : group.waves) {
      if (wave.waiting && wave.phase < group.opened) advance(wave);
    }
  }

  static void write(Player& wave, const Op& op, double at) {
    for (int i = 0; i < op.written_count; ++i) wave.registers[op.written[i]] = at;
  }

  static double occupy(double& free, double now, double cycles) {
    return free = std::max(free, now) + cycles;
  }

  void issue(Player& wave, Simd& simd, double now) {
    if (wave.step == wave.end) return finish(wave, simd, now);
    const auto [index, amount] = *wave.step++;
    const Op& op = trace_.ops[index];
    if (op.unit <= Unit::matrix16) {
      const double cycles = (op.unit == Unit::matrix8 ? costs_.matrix8 : costs_.matrix16) / op.cycles;
      write(wave, op, occupy(simd.vector_free, now, cycles) + kMatrixLatency);
    } else if (op.unit == Unit::vector) {
      write(wave, op, occupy(simd.vector_free, now, op.cycles) - 1 + kVectorLatency);
    } else if (op.unit == Unit::transcendental) {
      occupy(simd.vector_free, now, 1);
      occupy(simd.transcendental_free, now, kTranscendentalCycles);
      write(wave, op, now + kTranscendentalLatency);
    } else {
      occupy(simd.vector_free, now, op.moved * costs_.moved_register);
      wave.completes(op.counter, op.unit == Unit::lds ? through_lds(wave, amount, now)
                                                      : through_memory(wave, amount, now));
    }
    wave.time = now + 1;
    advance(wave);
  }

  double through_lds(const Player& wave, u32 passes, double now) {
    return occupy(lds_free_[wave.simd / 2], now, passes * costs_.lds_pass) + costs_.lds_latency;
  }

  double through_memory(const Player& wave, u32 requests, double now) {
    if (!requests) return now + costs_.lds_latency;  // the CU's cache has it
    const double crowding = wave.phase < trace_.crowding.size() ? trace_.crowding[wave.phase] : 1;
    const double sliced = occupy(wave.group->slice_free, now, requests * crowding * costs_.slice_request);
    return std::max(sliced, occupy(memory_free_, now, requests * costs_.request)) + costs_.global_latency;
  }

  // A workgroup holds its place until its stores are complete.
  void finish(Player& wave, Simd& simd, double now) {
    Group& group = *wave.group;
    std::erase(simd.waves, &wave);
    group.ended_at = std::max({group.ended_at, now, wave.all_but(int(Counter::store), 0)});
    if (--group.alive) {
      if (group.arrived == group.alive) group.last_arrival = std::max(group.last_arrival, now);
      return open_barrier(group);
    }
    const double ended_at = group.ended_at;
    ended_at_ = std::max(ended_at_, ended_at);
    groups_.remove_if([&](const Group& other) { return &other == &group; });
    start(ended_at);
  }

  const Trace& trace_;
  const Costs& costs_;
  u32 workgroups_, started_ = 0;
  std::list<Group> groups_;
  Simd simds_[kSimds];
  double lds_free_[kSimds / 2] = {}, memory_free_ = 0, ended_at_ = 0;
};

}  // namespace

double replay(const Trace& trace, const Costs& costs, u32 resident, u32 workgroups) {
  return Wgp(trace, costs, workgroups).run(resident);
}

}  // namespace sim::timing
