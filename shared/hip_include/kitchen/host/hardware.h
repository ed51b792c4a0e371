// What a launcher knows of its device: all that the choice of a tile or block may depend on, besides the
// shape.
#pragma once

#include <iterator>

#include "kitchen/types.h"

namespace kitchen {

// In the order of Element. Python, targets.json and the kernels' names spell the types so.
constexpr const char* kElementNames[] = {"i8", "u8", "i4", "e4m3", "f16", "bf16"};

// A family's entry in shared/cmake/targets.json, per multiprocessor and clock. The RDNA figures follow from
// instruction rates and bus widths: they are estimates, and were not tuned on a card.
struct Family {
  double multiply_adds[std::size(kElementNames)];  // 0 for a type that it does not multiply
  double fragment_bytes;  // read from shared memory; a fragment that both half-waves read counts once
  double cache_bytes;     // read from L2
  double step_latency;    // clocks: the least that a step takes, which is one trip to memory
  int shared_bytes;       // capacity
  int aliasing_bytes;     // rows a multiple of this apart crowd into few slices of L2; 0 if none do
  int waves;              // how many fit, with 64 x 64 sums each

  bool multiplies(Element element) const { return multiply_adds[int(element)] > 0; }
};

struct Hardware {
  Family family;
  int multiprocessors;  // WGPs on RDNA, SMs on NVIDIA
  // The wheel's HOPPER_KERNELS are there, and may run. `portable_loops` in core clears it between launches.
  bool hopper = false;
};

}  // namespace kitchen
