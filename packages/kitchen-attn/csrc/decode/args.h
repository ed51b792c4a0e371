// The arguments of decode attention: a few queries against a cache whose length only the device knows.
#pragma once

#include "common/views.h"

namespace kitchen::attention::decode {

constexpr int kThreads = 128;
// A block takes this many of the queries that share a key head.
constexpr int kRows = 4;
constexpr int kMostParts = 64;
// How many fit on a multiprocessor. The parts are as many as then run at once.
constexpr int kBlocksEach = 2;

struct Args {
  View q, k, v;
  const int* lengths;
  // [query][part]: the sums of values, and the pairs (top score in log2 units, total weight).
  float *sums, *weights;
  void* out;  // contiguous (batch, step, head, channel)
  float* lse;
  int heads, key_heads, steps, capacity, channels;
  int lane_bits;  // log2 of the lanes that share a key, 8 channels to each
  int parts;
  int causal;
  float scale;
};

}  // namespace kitchen::attention::decode
