// Attention in windows of a (time, height, width) grid: its geometry, and its kernels' arguments.
//
// Queries go in boxes, so that neighbours share most of their keys: 2 x 8 x 8 to a block, and 2 x 4 x 4 to a
// wave of 32. Keys are packed in tiles of 2 x 4 x 4. A grid that is `flat`, where that wastes fewer scores or
// each plane has its own window, has 1 x 8 x 16, 1 x 4 x 8 and 1 x 4 x 8.
#pragma once

#include "half/args.h"

namespace kitchen::attention::exact {

struct Point {
  int t, h, w;

  KITCHEN_SHARED_CODE Point operator+(const Point& other) const {
    return {t + other.t, h + other.h, w + other.w};
  }
  KITCHEN_SHARED_CODE bool is_inside(const Point& extent) const {
    return u32(t) < u32(extent.t) && u32(h) < u32(extent.h) && u32(w) < u32(extent.w);
  }
};

KITCHEN_SHARED_CODE Point block_extent(bool flat) { return flat ? Point{1, 8, 16} : Point{2, 8, 8}; }

// Log2 of a tile's extent.
KITCHEN_SHARED_CODE Point tile_bits(bool flat) { return flat ? Point{0, 2, 3} : Point{1, 2, 2}; }

// Each 16 rows are 4 x 4 of a plane.
KITCHEN_SHARED_CODE Point query_in_block(int row, bool flat) {
  const int h = row >> 2 & 3, w = row & 3, first = row >> 4 & 1, second = row >> 5 & 1, third = row >> 6;
  return flat ? Point{0, h + 4 * second, w + 4 * first + 8 * third}
              : Point{first, h + 4 * third, w + 4 * second};
}

KITCHEN_SHARED_CODE Point key_in_tile(int key, bool flat) {
  return flat ? Point{0, key >> 3, key & 7} : Point{key >> 4, key >> 2 & 3, key & 3};
}

// The values of RULES in kitchen_core/_ops/attn/window_reference.py.
enum class Rule : int { sliding, causal, centred };

struct Span {
  int first, end;
};

// How far back from its query a window reaches, away from the borders.
KITCHEN_SHARED_CODE int reach(Rule rule, int size) { return rule == Rule::causal ? size - 1 : size / 2; }

// The keys that the query at `index` sees. Both ends grow with it, and a smaller window lies within a larger.
KITCHEN_SHARED_CODE Span window_of(int index, Rule rule, int size, int length) {
  int first = index - reach(rule, size);
  if (rule == Rule::sliding) first = greater(lesser(first, length - size), 0);
  return {greater(first, 0), lesser(first + size, length)};
}

// A (batch, t, h, w, head, channel) view whose channels are as in `View`.
struct Volume {
  void* data;
  i64 batch_stride, t_stride, h_stride, w_stride, head_stride;
  Dtype dtype;

  KITCHEN_SHARED_CODE u16* row(u32 batch, u32 head, const Point& at) const {
    return static_cast<u16*>(data) + batch * batch_stride + head * head_stride + u32(at.t) * t_stride +
           u32(at.h) * h_stride + u32(at.w) * w_stride;
  }
};

// The keys that are packed at one time: some heads, counted through the batch, and some planes of tiles.
struct KeyTiles {
  Point extent;  // of the grid
  Point shift;   // the first tile starts this far before the grid, so that a wave's keys start on a tile
  Point across;  // how many tiles are packed along each axis
  int first_plane;
  u32 first_head;
  int flat;

  KITCHEN_SHARED_CODE Point tile_of(const Point& at) const {
    const Point bits = tile_bits(flat);
    return {(at.t + shift.t) >> bits.t, (at.h + shift.h) >> bits.h, (at.w + shift.w) >> bits.w};
  }

  KITCHEN_SHARED_CODE Point corner_of(const Point& tile) const {
    const Point bits = tile_bits(flat);
    return {(tile.t << bits.t) - shift.t, (tile.h << bits.h) - shift.h, (tile.w << bits.w) - shift.w};
  }
};

struct WindowPackArgs {
  static constexpr bool hidden_keys = true;
  Volume k, v;
  u8 *keys, *values;
  KeyTiles tiles;
  int heads, channels;
  int groups, steps;  // of a packed head
  i64 first_item, items;
};

constexpr int kMostWindows = 32;

struct WindowArgs {
  Volume q, out;
  const u8 *keys, *values;
  KeyTiles tiles;
  int planes;  // of queries, which stand at the last planes of the keys
  Rule rule_t, rule_h, rule_w;
  Point size;  // the largest
  int heads, key_heads, channels;
  float scale;
  Point blocks;     // along each axis, in this pass
  int first_plane;  // of its queries
  i64 first_block;
  int listed;  // whether each plane of keys has its own height and width
  int heights[kMostWindows], widths[kMostWindows];
};

}  // namespace kitchen::attention::exact
