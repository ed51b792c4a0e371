// How far ahead a wave that is short of registers can load.
#pragma once

namespace kitchen {

// Loads of 16 bytes a lane. RDNA's compiler would spill with more, and it runs more waves to hide the wait.
#ifdef KITCHEN_NVIDIA
constexpr int kMostLoadsInFlight = 16;
#else
constexpr int kMostLoadsInFlight = 8;
#endif

}  // namespace kitchen
