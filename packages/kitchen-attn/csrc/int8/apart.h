// Finds a tile's keys among those that are set apart.
#pragma once

#include "int8/args.h"
#include "kitchen/platform.h"

namespace kitchen::attention {

// One head's list, an entry to a lane. Every lane of the wave must take part in each call.
class ApartKeys {
 public:
  KITCHEN_DEVICE ApartKeys(const int* lists, i64 head)
      : own_(lists ? lists[head * kMostApart + opaque(lane_index())] - 1 : -1) {}

  // Sets of entries, as bits.
  KITCHEN_DEVICE u32 all() const { return ballot(own_ >= 0); }
  KITCHEN_DEVICE u32 in_tile(int tile) const { return ballot(u32(own_) / kTile == u32(tile)); }

  KITCHEN_DEVICE int key(int entry) const { return shuffle(own_, entry); }

  // The entry of a tile's row, or -1.
  KITCHEN_DEVICE int entry_of(int tile, int row) const {
    int entry = -1;
    for (u32 rest = in_tile(tile); rest; rest &= rest - 1) {
      if (key(lowest_bit(rest)) % kTile == row) entry = lowest_bit(rest);
    }
    return entry;
  }

  // Bit i says whether the tile's key i is set apart. A loop here would cost NVIDIA's kernels their uniform
  // registers.
  KITCHEN_DEVICE u64 rows_of(int tile) const {
    const auto half = [&](u32 index) KITCHEN_INLINE {
      return u32(uniform(reduce_lanes(u32(u32(own_) / 32 == index) << u32(own_) % 32, Sum())));
    };
    return half(2 * tile) | u64(half(2 * tile + 1)) << 32;
  }

 private:
  int own_;
};

}  // namespace kitchen::attention
