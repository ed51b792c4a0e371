// The shape of a block's tile of a matrix product, and the order of the tiles. Shared with launchers.
#pragma once

#include "kitchen/types.h"

namespace kitchen {

struct TileShape {
  int rows, columns;
  int depth_bytes;  // of each operand row in shared memory, per step of the main loop
  int wave_rows, wave_columns;

  KITCHEN_SHARED_CODE int waves() const { return rows / wave_rows * (columns / wave_columns); }
  KITCHEN_SHARED_CODE int threads() const { return waves() * kWaveSize; }
  // Both operands, twice.
  KITCHEN_SHARED_CODE int shared_bytes() const { return 2 * (rows + columns) * depth_bytes; }
};

struct TileIndex {
  int row, column;
};

// Tiles go down a band of `Band` tile rows, column by column, so that blocks which run together share
// operands.
template <unsigned Band = 8>
KITCHEN_SHARED_CODE TileIndex banded_tile(unsigned index, unsigned tile_rows, unsigned tile_columns) {
  const unsigned first = index / (Band * tile_columns) * Band;
  const unsigned height = lesser(Band, tile_rows - first);
  const unsigned within = index - first * tile_columns;
  return {int(first + within % height), int(within / height)};
}

}  // namespace kitchen
