// What Hopper's exact attention and its launcher agree on.
#pragma once

#include "common/views.h"
#include "kitchen/hopper/tensor_map.h"

namespace kitchen::attention::exact {

struct HopperShape {
  // A copy takes this much of each row, which is all that the swizzle spans.
  static constexpr int kPanelBytes = 128;

  int dim;     // the widest head
  int keys;    // of a tile
  int groups;  // that multiply
  int slices;  // how many of them share 64 queries, each with a part of the values' channels
  int stages, query_stages;

  KITCHEN_SHARED_CODE int rows() const { return 64 * groups / slices; }
  KITCHEN_SHARED_CODE int threads() const { return (groups + 1) * 4 * kWaveSize; }
  KITCHEN_SHARED_CODE int shared_bytes() const {
    return (query_stages * rows() + 2 * stages * keys) * dim * 2 + 256;
  }
};

KITCHEN_SHARED_CODE HopperShape hopper_shape_for(int channels) {
  // A narrow head has as much softmax to half the products, so it takes a third group to hide it.
  if (channels <= 64)
    return {.dim = 64, .keys = 128, .groups = 3, .slices = 1, .stages = 3, .query_stages = 2};
  if (channels <= 128)
    return {.dim = 128, .keys = 128, .groups = 2, .slices = 1, .stages = 2, .query_stages = 2};
  return {.dim = 512, .keys = 32, .groups = 2, .slices = 2, .stages = 2, .query_stages = 1};
}

struct HopperArgs {
  hopper::TensorMap q, k, v;  // (byte, row, head, batch)
  View out;
  float* lse;
  int heads, key_heads, rows, key_rows, channels;
  float scale;
  // An item is a shape's rows of one head. Each block takes every `blocks`-th.
  int first_item, end_item, blocks;
};

}  // namespace kitchen::attention::exact
