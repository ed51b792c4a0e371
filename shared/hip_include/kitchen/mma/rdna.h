// What the three RDNA policies share: lane l holds row l % 16 of the sums, columns 8 * (l / 16) onward.
//
// WMMA gives a lane one *column* of its result, so our right operand is its A and our left operand its B.
#pragma once

#include "kitchen/mma/elements.h"

namespace kitchen::detail {

struct RdnaLayout {
  static constexpr int kLaneRows = 1;
  static constexpr int kLaneColumns = 8;

  static KITCHEN_DEVICE int row(int) { return lane_index() % 16; }
  static KITCHEN_DEVICE int first_column() { return half() * 8; }
  static KITCHEN_DEVICE constexpr int operand_half(int column) { return column; }

  template <class T, class Combine>
  static KITCHEN_DEVICE T reduce_row(T value, Combine combine) {
    return combine(value, kitchen::shuffle_xor<16>(value));
  }

 protected:
  static KITCHEN_DEVICE int half() { return lane_index() / 16; }
};

// For the families whose fragments give each lane a whole row, the same in both halves of the wave.
struct WholeRowLayout : RdnaLayout {
  struct Left {
    Chunk chunks[2];
  };

  template <class Tile>
  static KITCHEN_DEVICE Left load_left(const Tile& tile, int first, int step) {
    return {
        {load<Chunk>(tile.at(first, row(0), 2 * step)), load<Chunk>(tile.at(first, row(0), 2 * step + 1))}};
  }

  static KITCHEN_DEVICE Left bytes_to_left(const SumBytes& first, const SumBytes& second) {
    return {{join_halves(first), join_halves(second)}};
  }
  static KITCHEN_DEVICE constexpr int operand_byte(int column) { return column; }

  static KITCHEN_DEVICE Left halves_to_left(const SumHalves& halves) {
    const Chunk front = join_halves({{halves[0], halves[1]}}), back = join_halves({{halves[2], halves[3]}});
    return {{{{front[0], front[1], back[0], back[1]}}, {{front[2], front[3], back[2], back[3]}}}};
  }

 private:
  static KITCHEN_DEVICE Chunk join_halves(const SumBytes& own) {
    const u32 other[] = {kitchen::shuffle_xor<16>(own[0]), kitchen::shuffle_xor<16>(own[1])};
    const bool upper = half();
    return {{upper ? other[0] : own[0], upper ? other[1] : own[1], upper ? own[0] : other[0],
             upper ? own[1] : other[1]}};
  }
};

}  // namespace kitchen::detail
