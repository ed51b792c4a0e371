// Chooses a tile by estimating each candidate's time: a pure function of the shape and the device.
#pragma once

#include <algorithm>
#include <span>

#include "kitchen/host/hardware.h"
#include "kitchen/tile/shape.h"

namespace kitchen {

struct ProductSize {
  i64 rows, columns;
  i64 depth_bytes;  // as the matrix instruction sees it: widened FP8 counts double
  Element element;  // likewise
};

// Clocks until the busiest multiprocessor is done.
inline double estimated_clocks(const TileShape& tile, const ProductSize& size, const Hardware& hardware) {
  const Family& rate = hardware.family;
  const double area = double(tile.rows) * tile.columns;
  const double matrix =
      area * tile.depth_bytes / size_of(size.element) / rate.multiply_adds[int(size.element)];
  const double staged = double(tile.rows + tile.columns) * tile.depth_bytes;
  const double fragments = double(tile.waves()) * (tile.wave_rows + tile.wave_columns) * tile.depth_bytes;
  const double memory = std::max((staged + fragments) / rate.fragment_bytes, staged / rate.cache_bytes);
  // The two overlap, but never fully.
  const double step = std::max(matrix, memory) + 0.25 * std::min(matrix, memory);

  const int waves = tile.wave_rows * tile.wave_columns >= 64 * 64 ? rate.waves : 2 * rate.waves;
  const i64 fit = std::max(1, std::min(rate.shared_bytes / tile.shared_bytes(), waves / tile.waves()));
  const i64 blocks = ceil_div<i64>(size.rows, tile.rows) * ceil_div<i64>(size.columns, tile.columns);
  const i64 share = ceil_div<i64>(blocks, hardware.multiprocessors);
  const i64 steps = ceil_div<i64>(size.depth_bytes, tile.depth_bytes);
  const auto round = [&](i64 resident) {
    const double epilogue = 2 * rate.step_latency + resident * area / 16;
    return resident ? steps * std::max(resident * step, rate.step_latency) + epilogue : 0;
  };
  return share / fit * round(fit) + round(share % fit);
}

// The index of the quickest tile. The first wins a tie.
inline int choose_tile(std::span<const TileShape> tiles, const ProductSize& size, const Hardware& hardware) {
  const auto clocks = [&](const TileShape& tile) { return estimated_clocks(tile, size, hardware); };
  return int(std::ranges::min_element(tiles, {}, clocks) - tiles.begin());
}

// How many rows one launch takes, a multiple of the tile's. A display driver resets the GPU after two
// seconds, so a launch is held to an estimated eighth of a second at 2 GHz.
inline i64 rows_per_launch(const TileShape& tile, const ProductSize& size, const Hardware& hardware) {
  constexpr double kMostClocks = 0.25e9;
  const i64 launches = i64(estimated_clocks(tile, size, hardware) / kMostClocks) + 1;
  return round_up<i64>(ceil_div(size.rows, launches), tile.rows);
}

}  // namespace kitchen
