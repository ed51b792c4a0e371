// What the quantizers of images and of filters share. A thread holds a run of 16 channels.
#pragma once

#include "int8/args.h"
#include "kitchen/formats/int8.h"
#include "kitchen/hadamard.h"

namespace kitchen::vae {

using QuantizerRun = Packed<float, kQuantizerRun>;

// Every lane of the wave must take part. The result belongs at rotated_channel() of where the run came from.
KITCHEN_DEVICE QuantizerRun rotated(QuantizerRun run) {
  run = rotated_run<16>(run);
  reflect_across_lanes<1>(run);
  return run;
}

KITCHEN_DEVICE int rotated_channel(int channel) { return channel ^ 3 * kQuantizerRun; }

KITCHEN_DEVICE float largest_of(float largest, const QuantizerRun& run) {
#pragma unroll
  for (int i = 0; i < kQuantizerRun; ++i) largest = max_magnitude(largest, run[i]);
  return largest;
}

template <int Threads>
KITCHEN_DEVICE float largest_in_block(float largest) {
  static KITCHEN_SHARED float waves[Threads / kWaveSize];
  largest = reduce_lanes(largest, MaxMagnitude{});
  if (lane_index() == 0) waves[wave_index()] = largest;
  block_barrier();
  for (const float part : waves) largest = max_magnitude(largest, part);
  return largest;
}

KITCHEN_DEVICE Chunk encoded(const QuantizerRun& run, float inverse) {
  Chunk codes;
#pragma unroll
  for (int i = 0; i < kQuantizerRun; i += 4) {
    codes[i / 4] =
        pack_i8({run[i] * inverse, run[i + 1] * inverse, run[i + 2] * inverse, run[i + 3] * inverse});
  }
  return codes;
}

}  // namespace kitchen::vae
