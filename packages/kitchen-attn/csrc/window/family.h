// Which loop takes windows on this family.
#pragma once

#include "kitchen/mma/policy.h"

namespace kitchen::attention::exact {

// Where each byte of a right-hand fragment goes to one lane, waves run wave_loop.h, and the fragments are
// packed lane by lane. The other families read a fragment several times over, which takes shared memory.
constexpr bool kWavesApart = Mma::kHasMatrixUnit && sizeof(Mma::Right) == sizeof(Chunk);

}  // namespace kitchen::attention::exact
