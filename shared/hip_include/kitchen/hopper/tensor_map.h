// The opaque description of a tensor that Hopper's copy engine (TMA) reads. Shared with launchers.
#pragma once

#include "kitchen/types.h"

namespace kitchen::hopper {

struct alignas(64) TensorMap {
  u64 words[16];
};

}  // namespace kitchen::hopper
