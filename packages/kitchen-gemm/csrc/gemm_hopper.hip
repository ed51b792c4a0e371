// The GEMMs on Hopper's own pipeline: TMA fills a ring of stages and wgmma drains it.
//
// Blocks are persistent. One thread copies, running ahead into the next tile during the epilogue, and two
// groups multiply 64 rows each. The two blocks of a cluster each fetch half of their common right operand.
// Its tensor map shuffles each 32 rows so that a lane's sums are runs of eight columns, as the epilogue
// likes.
#include "epilogue.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/hopper/wgmma.h"
#include "kitchen/mma/shared_tile.h"

namespace kitchen::hopper {

template <HopperTile Tile, Element E>
class Gemm {
 public:
  static KITCHEN_DEVICE void run(const HopperGemmArgs& args) {
    Shared& shared = large_shared<Shared>();
    static_assert(sizeof(Shared) <= Tile.shared_bytes());
    if (thread_index() == 0) {
      for (int stage = 0; stage < Tile.stages; ++stage) {
        shared.full[stage].initialize(1);
        shared.empty[stage].initialize(kCluster * kMultiplyingWaves);
      }
      publish_barriers();
    }
    cluster_barrier();
    if (thread_index() >= kMultiplyingWaves * kWaveSize) {
      shrink_registers<40>();
      if (thread_index() == kMultiplyingWaves * kWaveSize) copy_tiles(args, shared);
    } else {
      grow_registers<232>();
      multiply_tiles(args, shared);
    }
    // A block must outlive the other's arrivals at its barriers.
    cluster_barrier();
  }

 private:
  static constexpr int kCluster = HopperTile::kCluster, kDepthBytes = HopperTile::kDepthBytes;
  static constexpr int kMultiplyingWaves = HopperTile::kRows / 16;
  static constexpr int kSlices = kDepthBytes / 32, kSums = Tile.columns / 2;

  struct Stage {
    SharedTile<HopperTile::kRows, kDepthBytes> left;
    SharedTile<Tile.columns, kDepthBytes> right;
  };

  struct Shared {
    Stage stages[Tile.stages];
    Barrier full[Tile.stages], empty[Tile.stages];
  };

  static KITCHEN_DEVICE int rank() { return block_x() % kCluster; }

  template <class Body>
  static KITCHEN_DEVICE void for_each_tile(const HopperGemmArgs& args, Body body) {
    const int rows = ceil_div(args.output.rows, kCluster * HopperTile::kRows);
    const int columns = ceil_div(args.output.columns, Tile.columns);
    for (int index = block_x() / kCluster; index < rows * columns; index += args.clusters) {
      const TileIndex tile = banded_tile(index, rows, columns);
      body((tile.row * kCluster + rank()) * HopperTile::kRows, tile.column * Tile.columns);
    }
  }

  static KITCHEN_DEVICE void copy_tiles(const HopperGemmArgs& args, Shared& shared) {
    Cursor<Tile.stages> cursor;
    const int own = rank() * (Tile.columns / kCluster);
    for_each_tile(args, [&](int first_row, int first_column) KITCHEN_INLINE {
      for (int step = 0; step < args.steps; ++step, cursor.advance()) {
        Stage& stage = shared.stages[cursor.stage];
        Barrier& full = shared.full[cursor.stage];
        shared.empty[cursor.stage].wait(cursor.parity ^ 1);
        full.arrive_expecting(sizeof(Stage));
        const int byte = step * kDepthBytes;
        copy_box(&stage.left, args.left, {byte, first_row}, full);
        copy_box<kCluster>(stage.right.at(own, 0, 0), args.right, {byte, 0, 0, 0, (first_column + own) / 32},
                           full);
      }
    });
  }

  static KITCHEN_DEVICE void release(Shared& shared, int stage) {
    if (lane_index() < kCluster) shared.empty[stage].arrive_in_block(lane_index());
  }

  // Starts one step's product for the columns from `first_column` on.
  template <int Count>
  static KITCHEN_DEVICE void start(SumOf<E> (&sums)[Count], const Stage& stage, int first_column,
                                   bool accumulate) {
    const int group_row = shuffle(thread_index() / kGroupThreads * 64, 0);
    begin_multiplies();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      multiply<E>(sums, describe<kDepthBytes>(stage.left.at(group_row, 0, 0), slice),
                  describe<kDepthBytes>(stage.right.at(first_column, 0, 0), slice), accumulate || slice > 0);
    }
    commit_multiplies();
  }

  static KITCHEN_DEVICE void accumulate(SumOf<E> (&sums)[kSums], Shared& shared, Cursor<Tile.stages>& cursor,
                                        int steps) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      shared.full[cursor.stage].wait(cursor.parity);
      start(sums, shared.stages[cursor.stage], 0, step > 0);
      wait_for_multiplies<1>();
      if (step > 0) release(shared, previous);
      previous = cursor.stage;
    }
    wait_for_multiplies<0>();
    pin(sums);
    release(shared, previous);
  }

  // For FP8: each step's short sums are added up in fp32, 128 columns at a time, while the other group
  // multiplies.
  static KITCHEN_DEVICE void accumulate_in_parts(float (&sums)[kSums], Shared& shared,
                                                 Cursor<Tile.stages>& cursor, int steps) {
    float part[64];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0.0f;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      shared.full[cursor.stage].wait(cursor.parity);
#pragma unroll
      for (int first = 0; first < kSums; first += 64) {
        pin(part);
        start(part, shared.stages[cursor.stage], 2 * first, false);
        wait_for_multiplies<0>();
        pin(part);
        if (first + 64 == kSums) release(shared, cursor.stage);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[first + i] += part[i];
      }
    }
  }

  // The epilogue has no other waves to hide behind, so what it reads should be in cache by then.
  static KITCHEN_DEVICE void prefetch_inputs(const GemmOutput& output, int row, int first_column) {
    const auto touch = [&](const void* base, Dtype dtype, int column) KITCHEN_INLINE {
      if (column < output.columns) prefetch(static_cast<const u8*>(base) + i64(column) * size_of(dtype));
    };
    const int column = first_column + lane_index() * (Tile.columns / kWaveSize);
    if (output.scale_each_column) touch(output.column_scale, Dtype::f32, column);
    if (output.bias) touch(output.bias, output.bias_dtype, column);
    if (!output.residual) return;
    touch(output.residual_scale, output.residual_scale_dtype, column);
    for (int m = row; m < lesser(row + 16, output.rows); m += 8) {
      const u8* start = static_cast<const u8*>(output.residual) + GemmEpilogue<8>{output}.row_start(m);
      for (int n = lane_index() % 4 * 32; n < Tile.columns; n += 128)
        touch(start, output.dtype, first_column + n);
    }
  }

  static KITCHEN_DEVICE void multiply_tiles(const HopperGemmArgs& args, Shared& shared) {
    Cursor<Tile.stages> cursor;
    const GemmEpilogue<8> epilogue{args.output, true};
    for_each_tile(args, [&](int first_row, int first_column) KITCHEN_INLINE {
      const int row = first_row + wave_index() * 16 + lane_index() / 4;
      const GemmEpilogue<8>::Row rows[] = {epilogue.row(row), epilogue.row(row + 8)};
      prefetch_inputs(args.output, row, first_column);
      SumOf<E> sums[kSums];
      if constexpr (E == Element::e4m3) {
        accumulate_in_parts(sums, shared, cursor, args.steps);
      } else {
        accumulate(sums, shared, cursor, args.steps);
      }
#pragma unroll
      for (int run = 0; run < Tile.columns / 32; ++run) {
        const auto columns = epilogue.columns(first_column + 32 * run + lane_index() % 4 * 8);
        const RunSpan<8>::Raw residuals[] = {epilogue.fetch(rows[0], columns),
                                             epilogue.fetch(rows[1], columns)};
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          Packed<SumOf<E>, 8> values;
#pragma unroll
          for (int c = 0; c < 8; ++c) values[c] = sums[16 * run + c / 2 * 4 + 2 * r + c % 2];
          epilogue.store(rows[r], columns, residuals[r], values);
        }
      }
    });
  }
};

}  // namespace kitchen::hopper

#define KITCHEN_HOPPER_GEMM(element, tile)                                              \
  KITCHEN_CLUSTER_KERNEL(gemm_hopper_##element##_##tile, kitchen::HopperTile::kThreads, \
                         kitchen::HopperTile::kCluster, kitchen::HopperGemmArgs) {      \
    constexpr kitchen::HopperTile kTile = kitchen::kHopperTiles[tile];                  \
    kitchen::hopper::Gemm<kTile, kitchen::Element::element>::run(args);                 \
  }

KITCHEN_HOPPER_GEMM(i8, 0)
KITCHEN_HOPPER_GEMM(i8, 1)
KITCHEN_HOPPER_GEMM(e4m3, 0)
KITCHEN_HOPPER_GEMM(e4m3, 1)
KITCHEN_HOPPER_GEMM(f16, 0)
KITCHEN_HOPPER_GEMM(f16, 1)
KITCHEN_HOPPER_GEMM(bf16, 0)
KITCHEN_HOPPER_GEMM(bf16, 1)
