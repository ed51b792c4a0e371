// The tile core: one block's tile of sums[m][n] = left[m][:] . right[n][:].
//
// Operands go from global memory to registers to shared memory, which is double-buffered with one barrier a
// step. Global loads are issued a whole step before they are needed.
//
// An operand is a *source* that holds one chunk for each pass of its Staging:
//   fetch_first(), fetch()   start loading the first step, or the next one
//   fetch_in_pairs(parity)   optional, for a left operand: fetch() in an unrolled loop, given the step's
//   parity chunk(pass)              what goes into shared memory
// An *epilogue* takes the sums, a run of Mma::kLaneColumns at a time:
//   row(m), columns(n)       whatever it needs for a row, or for the run that starts at column n
//   fetch(row, columns)      loads what it needs for both; all rows are fetched before any is stored
//   store(row, columns, fetched, sums)
#pragma once

#include "kitchen/mma/policy.h"
#include "kitchen/mma/shared_tile.h"
#include "kitchen/tile/shape.h"

namespace kitchen {

// Which chunks of an operand's tile a thread copies: the same chunk of one row in each pass.
template <TileShape Shape, bool IsRight>
struct Staging {
  static constexpr int kRows = IsRight ? Shape.columns : Shape.rows;
  static constexpr int kChunksPerRow = Shape.depth_bytes / 16;
  static constexpr int kRowsPerPass = Shape.threads() / kChunksPerRow;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(kRowsPerPass % 8 == 0 && kRows % kRowsPerPass == 0);
  using Tile = SharedTile<kRows, Shape.depth_bytes>;

  static KITCHEN_DEVICE int chunk() { return thread_index() % unsigned(kChunksPerRow); }

  // The operand's row, counted from the tile's first.
  static KITCHEN_DEVICE int row(int pass) {
    const int slot = pass * kRowsPerPass + first_slot();
    return IsRight ? (slot & ~15) | Mma::right_row(slot & 15) : slot;
  }

  template <class Source>
  static KITCHEN_DEVICE void commit(const Source& source, Tile& tile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      store(tile.at(pass * kRowsPerPass, first_slot(), chunk()), source.chunk(pass));
    }
  }

 private:
  static KITCHEN_DEVICE int first_slot() { return thread_index() / unsigned(kChunksPerRow); }
};

// One type for every element, so that a kernel's products share their memory.
template <TileShape Shape>
struct StageOf {
  typename Staging<Shape, false>::Tile left;
  typename Staging<Shape, true>::Tile right;
};

template <TileShape Shape, Element E>
class TileProduct {
 public:
  using LeftStaging = Staging<Shape, false>;
  using RightStaging = Staging<Shape, true>;

  // Starts from another product's sums, times scales.row(m).scale and scales.column_scales(n).
  template <Element Other, class Scales>
  KITCHEN_DEVICE void start_from(const TileProduct<Shape, Other>& other, const Scales& scales, int first_row,
                                 int first_column) {
    float of_row[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) of_row[r] = scales.row(first_row + own_row(r)).scale;
#pragma unroll
    for (int j = 0; j < kColumnFragments; ++j) {
      const auto of_column = scales.column_scales(first_column + own_column(j));
#pragma unroll
      for (int i = 0; i < kRows * Mma::kLaneColumns; ++i) {
        const float scale = of_row[i / Mma::kLaneColumns] * of_column[i % Mma::kLaneColumns];
        sums_[i / 8][j][i % 8] = settled(float(other.sums_[i / 8][j][i % 8]) * scale);
      }
    }
  }

  // Takes the kernel's large_shared memory, Shape.shared_bytes() of it. `Unrolled` takes two steps a turn:
  // that doubles the loop, and makes every address in shared memory a constant offset.
  template <bool Unrolled = false, class Left, class Right>
  KITCHEN_DEVICE void accumulate(Left& left, Right& right, int steps) {
    if (steps == 0) return;
    Stage* stages = large_shared<Stage[2]>();
    static_assert(sizeof(Stage[2]) == Shape.shared_bytes());
    left.fetch_first();
    right.fetch_first();
    commit(left, right, stages[0]);
    if (steps > 1) {
      fetch<Unrolled>(left, 1);
      right.fetch();
    }
    const auto take = [&](int step, int parity) KITCHEN_INLINE {
      block_barrier();
      multiply<0, kSlices / 2>(stages[parity & 1]);
      // The barrier above saw every wave finish with the other stage.
      if (step + 1 < steps) commit(left, right, stages[~parity & 1]);
      if (step + 2 < steps) {
        fetch<Unrolled>(left, parity);
        right.fetch();
      }
      multiply<kSlices / 2, kSlices>(stages[parity & 1]);
    };
    if constexpr (Unrolled) {
#pragma unroll 1
      for (int step = 0; step < steps; step += 2) {
        take(step, 0);
        if (step + 1 < steps) take(step + 1, 1);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) take(step, step);
    }
  }

  template <class Epilogue>
  KITCHEN_DEVICE void finish(const Epilogue& epilogue, int first_row, int first_column) {
    decltype(epilogue.row(0)) rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = epilogue.row(first_row + own_row(r));
    // Rolled, to keep the code small: each round takes the first column of fragments and shifts the rest.
#pragma unroll 1
    for (int j = 0; j < kColumnFragments; ++j) {
      const auto columns = epilogue.columns(first_column + own_column(j));
      decltype(epilogue.fetch(rows[0], columns)) fetched[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) fetched[r] = epilogue.fetch(rows[r], columns);
#pragma unroll
      for (int r = 0; r < kRows; ++r) epilogue.store(rows[r], columns, fetched[r], run(r, 0));
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
        for (int next = 1; next < kColumnFragments; ++next) sums_[i][next - 1] = sums_[i][next];
      }
    }
  }

  // For an epilogue whose store(rows, n, runs) takes all of a lane's rows at once. Nothing is shifted.
  template <class Epilogue>
  KITCHEN_DEVICE void finish_unrolled(const Epilogue& epilogue, int first_row, int first_column) {
    decltype(epilogue.row(0)) rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = epilogue.row(first_row + own_row(r));
#pragma unroll
    for (int j = 0; j < kColumnFragments; ++j) {
      Run runs[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) runs[r] = run(r, j);
      epilogue.store(rows, first_column + own_column(j), runs);
    }
  }

 private:
  template <TileShape, Element>
  friend class TileProduct;

  static constexpr int kRowFragments = Shape.wave_rows / 16;
  static constexpr int kRows = kRowFragments * Mma::kLaneRows;  // of a lane
  static constexpr int kColumnFragments = Shape.wave_columns / 16;
  static constexpr int kSlices = Shape.depth_bytes / 32;
  static constexpr unsigned kWavesAcross = Shape.columns / Shape.wave_columns;

  using Stage = StageOf<Shape>;
  using Run = Packed<SumOf<E>, Mma::kLaneColumns>;

  KITCHEN_DEVICE Run run(int r, int j) const {
    Run run;
#pragma unroll
    for (int c = 0; c < Mma::kLaneColumns; ++c) {
      run[c] = sums_[r / Mma::kLaneRows][j][r % Mma::kLaneRows * Mma::kLaneColumns + c];
    }
    return run;
  }

  KITCHEN_DEVICE int own_row(int r) const {
    return wave_row_ + r / Mma::kLaneRows * 16 + Mma::row(r % Mma::kLaneRows);
  }
  KITCHEN_DEVICE int own_column(int j) const { return wave_column_ + j * 16 + Mma::first_column(); }

  template <bool Unrolled, class Source>
  static KITCHEN_DEVICE void fetch(Source& source, int parity) {
    if constexpr (Unrolled && requires { source.fetch_in_pairs(parity); }) {
      source.fetch_in_pairs(parity);
    } else {
      source.fetch();
    }
  }

  template <class Left, class Right>
  static KITCHEN_DEVICE void commit(const Left& left, const Right& right, Stage& stage) {
    LeftStaging::commit(left, stage.left);
    RightStaging::commit(right, stage.right);
  }

  template <int Begin, int End>
  KITCHEN_DEVICE void multiply(const Stage& stage) {
#pragma unroll
    for (int slice = Begin; slice < End; ++slice) {
      Mma::Right right[kColumnFragments];
#pragma unroll
      for (int j = 0; j < kColumnFragments; ++j) {
        right[j] = Mma::load_right(stage.right, wave_column_ + 16 * j, slice);
      }
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        const Mma::Left left = Mma::load_left(stage.left, wave_row_ + 16 * i, slice);
#pragma unroll
        for (int j = 0; j < kColumnFragments; ++j) Mma::multiply<E>(sums_[i][j], left, right[j]);
      }
    }
  }

  const int wave_row_ = wave_index() / kWavesAcross * Shape.wave_rows;
  const int wave_column_ = wave_index() % kWavesAcross * Shape.wave_columns;
  Sums<E> sums_[kRowFragments][kColumnFragments] = {};
};

}  // namespace kitchen
