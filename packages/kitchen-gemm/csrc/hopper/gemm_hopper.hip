// The GEMMs on Hopper's own pipeline: TMA fills a ring of stages and wgmma drains it.
//
// Blocks are persistent. One thread copies, running ahead into the next tile during the epilogue, and two
// groups multiply 64 rows each. The two blocks of a cluster each fetch half of their common right operand.
// Its tensor map shuffles each 32 rows so that a lane's sums are runs of eight columns, as the epilogue
// likes.
#include "epilogue.h"
#include "hopper/args.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/hopper/wgmma.h"
#include "kitchen/mma/policy.h"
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

  using Sums = SumOf<E>[kSums];
  using Epilogue = GemmEpilogue<8>;

  // Each thread of a group fills in two columns.
  struct ColumnTerms {
    float scale[2 * kGroupThreads], bias[2 * kGroupThreads], residual_scale[2 * kGroupThreads];
  };

  struct Shared {
    Stage stages[Tile.stages];
    ColumnTerms terms[2][2];  // by group; tiles take turns, so that one barrier a tile is enough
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

  static KITCHEN_DEVICE int group() { return shuffle(thread_index() / kGroupThreads, 0); }

  static KITCHEN_DEVICE void accumulate(Sums& sums, Shared& shared, Cursor<Tile.stages>& cursor, int steps) {
    const int group_row = group() * 64;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      const Stage& stage = shared.stages[cursor.stage];
      shared.full[cursor.stage].wait(cursor.parity);
      begin_multiplies();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        multiply<E>(sums, describe<kDepthBytes>(stage.left.at(group_row, 0, 0), slice),
                    describe<kDepthBytes>(&stage.right, slice), step > 0 || slice > 0);
      }
      commit_multiplies();
      wait_for_multiplies<1>();
      if (step > 0) release(shared, previous);
      previous = cursor.stage;
    }
    wait_for_multiplies<0>();
    pin(sums);
    release(shared, previous);
  }

  // For FP8: each step's short sums are added up in fp32, 128 columns at a time, while the other group
  // multiplies. The left operand waits in registers, or reading it twice would saturate shared memory.
  static KITCHEN_DEVICE void accumulate_in_parts(Sums& sums, Shared& shared, Cursor<Tile.stages>& cursor,
                                                 int steps) {
    float part[64];
    Mma::Left left[kSlices];
    const int wave_row = shuffle(wave_index() * 16, 0);
    const auto read_left = [&]() KITCHEN_INLINE {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        left[slice] = Mma::load_left(shared.stages[cursor.stage].left, wave_row, slice);
    };
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0.0f;
    shared.full[cursor.stage].wait(cursor.parity);
    read_left();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const u64 right = describe<kDepthBytes>(&shared.stages[cursor.stage].right, 0);
#pragma unroll
      for (int first = 0; first < kSums; first += 64) {
        pin(part);
        begin_multiplies();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          multiply<E>(part, left[slice], right + (2 * first * kDepthBytes + 32 * slice) / 16, slice > 0);
        }
        commit_multiplies();
        if (first + 64 < kSums) {
          wait_for_multiplies<0>();
        } else {
          // This product hides the wait for the next step, and the additions below hide its reads.
          const int finished = cursor.stage;
          cursor.advance();
          if (step + 1 < steps) shared.full[cursor.stage].wait(cursor.parity);
          wait_for_multiplies<0>();
          if (step + 1 < steps) read_left();
          release(shared, finished);
        }
        pin(part);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[first + i] += part[i];
      }
    }
  }

  template <Dtype Out, bool HasResidual>
  static KITCHEN_DEVICE void finish(const GemmOutput& output, const Sums& sums,
                                    const Epilogue::Row (&rows)[2], const ColumnTerms& terms,
                                    int first_column) {
    const Epilogue epilogue{output, true, Out, HasResidual};
    const auto columns = [&](int run) KITCHEN_INLINE {
      const int n = 32 * run + lane_index() % 4 * 8;
      return Epilogue::Columns{epilogue.span(first_column + n), load<Epilogue::Floats>(terms.scale + n),
                               load<Epilogue::Floats>(terms.bias + n),
                               load<Epilogue::Floats>(terms.residual_scale + n)};
    };
    // As many residual loads in flight as 32 registers hold.
    constexpr int kBatch = 8 / size_of(Out);
#pragma unroll
    for (int first = 0; first < Tile.columns / 32; first += kBatch) {
      Epilogue::Raw residuals[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) residuals[i] = epilogue.fetch(rows[i % 2], columns(first + i / 2));
#pragma unroll
      for (int run = first; run < first + kBatch; ++run) {
        const auto run_columns = columns(run);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          Packed<SumOf<E>, 8> values;
#pragma unroll
          for (int c = 0; c < 8; ++c) values[c] = sums[16 * run + c / 2 * 4 + 2 * r + c % 2];
          epilogue.store(rows[r], run_columns, residuals[2 * (run - first) + r], values);
        }
      }
    }
  }

  static KITCHEN_DEVICE void prefetch_residual(const Epilogue& epilogue, int row, int first_column) {
    const int size = size_of(epilogue.dtype);
    const int bytes = lesser(Tile.columns, epilogue.output.columns - first_column) * size;
    for (int byte = lane_index() % 4 * 128; byte < bytes; byte += 4 * 128) {
      prefetch(epilogue.residual_row(row) + i64(first_column) * size + byte);
    }
  }

  // The epilogue has no other waves to hide behind, so all that it reads is asked for before the main loop.
  static KITCHEN_DEVICE void multiply_tiles(const HopperGemmArgs& args, Shared& shared) {
    const GemmOutput& output = args.output;
    const Epilogue epilogue{output, true};
    const GemmEpilogue<2> pairs{output, true};
    const int pair = thread_index() % kGroupThreads * 2;
    Cursor<Tile.stages> cursor;
    int turn = 0;
    for_each_tile(args, [&](int first_row, int first_column) KITCHEN_INLINE {
      const int row = first_row + wave_index() * 16 + lane_index() / 4;
      const Epilogue::Row rows[] = {epilogue.row(row), epilogue.row(row + 8)};
      const auto raw = pairs.fetch_columns(first_column + pair);
      if (output.residual) {
        prefetch_residual(epilogue, row, first_column);
        prefetch_residual(epilogue, row + 8, first_column);
      }

      Sums sums;
      if constexpr (E == Element::e4m3) {
        accumulate_in_parts(sums, shared, cursor, args.steps);
      } else {
        accumulate(sums, shared, cursor, args.steps);
      }

      ColumnTerms& terms = shared.terms[group()][turn ^= 1];
      const auto own = pairs.widen(first_column + pair, raw);
      store(terms.scale + pair, own.scale);
      store(terms.bias + pair, own.bias);
      store(terms.residual_scale + pair, own.residual_scale);
      group_barrier(group());
      static_for<3>([&](auto code) KITCHEN_INLINE {
        constexpr Dtype kOut = Dtype(decltype(code)::value);
        if (output.dtype != kOut) return;
        if (output.residual) return finish<kOut, true>(output, sums, rows, terms, first_column);
        finish<kOut, false>(output, sums, rows, terms, first_column);
      });
    });
  }
};

}  // namespace kitchen::hopper

#define KITCHEN_HOPPER_GEMM(element, tile)                                                         \
  KITCHEN_CLUSTER_KERNEL(gemm_hopper_##element##_##tile, kitchen::hopper::HopperTile::kThreads,    \
                         kitchen::hopper::HopperTile::kCluster, kitchen::hopper::HopperGemmArgs) { \
    constexpr kitchen::hopper::HopperTile kTile = kitchen::hopper::kHopperTiles[tile];             \
    kitchen::hopper::Gemm<kTile, kitchen::Element::element>::run(args);                            \
  }

KITCHEN_HOPPER_GEMM(i8, 0)
KITCHEN_HOPPER_GEMM(i8, 1)
KITCHEN_HOPPER_GEMM(e4m3, 0)
KITCHEN_HOPPER_GEMM(e4m3, 1)
KITCHEN_HOPPER_GEMM(f16, 0)
KITCHEN_HOPPER_GEMM(f16, 1)
KITCHEN_HOPPER_GEMM(bf16, 0)
KITCHEN_HOPPER_GEMM(bf16, 1)
