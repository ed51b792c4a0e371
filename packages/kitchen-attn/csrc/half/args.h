// The arguments of exact attention's kernels, the shapes of their blocks, and the packed form of K and V.
//
// K and V are packed head by head, as [group of 16 keys][step of 16 channels] fragments, with zeros past the
// last key and channel. A fragment of K has a row for each key, and one of V a row for each channel. Rows and
// elements are in the order that the family's instructions want, so a tile goes to shared memory as it is.
#pragma once

#include "common/views.h"

namespace kitchen::attention::exact {

constexpr int kFragmentBytes = 16 * 16 * 2;
constexpr int kPackThreads = 64;

struct Shape {
  int dim;        // the widest head
  int rows;       // queries of a block
  int keys;       // of a tile
  int wave_rows;  // queries of a wave
  int slices;     // how many waves share those queries, each with a part of the channels

  KITCHEN_SHARED_CODE int threads() const { return rows / wave_rows * slices * kWaveSize; }
  KITCHEN_SHARED_CODE int tile_bytes() const { return keys * dim * 2; }
};

// Registers decide these: a wave's queries and their sums take up to 192 of its 256.
KITCHEN_SHARED_CODE Shape shape_for(int channels) {
  if (channels <= 64) return {.dim = 64, .rows = 128, .keys = 32, .wave_rows = 32, .slices = 1};
  if (channels <= 128) return {.dim = 128, .rows = 128, .keys = 32, .wave_rows = 16, .slices = 1};
  if (channels <= 256) return {.dim = 256, .rows = 64, .keys = 16, .wave_rows = 16, .slices = 1};
  return {.dim = 512, .rows = 64, .keys = 16, .wave_rows = 16, .slices = 2};
}

struct PackArgs {
  View k, v;
  u8 *keys, *values;
  int heads, rows, channels;
  int groups, steps;  // of a packed head
  bool hidden_keys;   // some query may not see every key
  i64 first_item, items;
};

struct AttendArgs {
  View q, out;
  const u8 *keys, *values;
  Mask mask;      // Rows are aligned to, and padded to, 4 elements.
  int mask_keys;  // 0 with no mask, and 4 for one that is the same for all keys
  float* lse;
  int heads, key_heads, rows, key_rows, channels;
  float scale;
  bool causal;
  i64 first_block;
};

}  // namespace kitchen::attention::exact
