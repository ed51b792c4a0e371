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

template <HopperTile Tile, Element E, class Args>
class Gemm {
 public:
  static KITCHEN_DEVICE void run(const Args& args) {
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
  static constexpr bool kLowRank = sizeof(Args) > sizeof(HopperGemmArgs);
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
  static KITCHEN_DEVICE void for_each_tile(const Args& args, Body body) {
    const int rows = ceil_div(args.output.rows, kCluster * HopperTile::kRows);
    const int columns = ceil_div(args.output.columns, Tile.columns);
    for (int index = block_x() / kCluster; index < rows * columns; index += args.clusters) {
      const TileIndex tile = banded_tile(index, rows, columns);
      body((tile.row * kCluster + rank()) * HopperTile::kRows, tile.column * Tile.columns);
    }
  }

  static KITCHEN_DEVICE void copy_tiles(const Args& args, Shared& shared) {
    Cursor<Tile.stages> cursor;
    const int own = rank() * (Tile.columns / kCluster);
    for_each_tile(args, [&](int first_row, int first_column) KITCHEN_INLINE {
      const auto copy = [&](const TensorMap& left, const TensorMap& right, int bytes) KITCHEN_INLINE {
        for (int byte = 0; byte < bytes; byte += kDepthBytes, cursor.advance()) {
          Stage& stage = shared.stages[cursor.stage];
          Barrier& full = shared.full[cursor.stage];
          shared.empty[cursor.stage].wait(cursor.parity ^ 1);
          full.arrive_expecting(sizeof(Stage));
          copy_box(&stage.left, left, {byte, first_row}, full);
          copy_box<kCluster>(stage.right.at(own, 0, 0), right, {byte, 0, 0, 0, (first_column + own) / 32},
                             full);
        }
      };
      copy(args.left, args.right, args.steps * kDepthBytes);
      if constexpr (kLowRank) copy(args.hidden, args.up, args.rank_bytes);
    });
  }

  static KITCHEN_DEVICE void release(Shared& shared, int stage) {
    if (lane_index() < kCluster) shared.empty[stage].arrive_in_block(lane_index());
  }

  static KITCHEN_DEVICE int group() { return shuffle(thread_index() / kGroupThreads, 0); }

  template <Element Operands, bool GoesOn>
  static KITCHEN_DEVICE void accumulate(SumOf<Operands> (&sums)[kSums], Shared& shared,
                                        Cursor<Tile.stages>& cursor, int steps) {
    const int group_row = group() * 64;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      const Stage& stage = shared.stages[cursor.stage];
      shared.full[cursor.stage].wait(cursor.parity);
      begin_multiplies();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        multiply<Operands>(sums, describe<kDepthBytes>(stage.left.at(group_row, 0, 0), slice),
                           describe<kDepthBytes>(&stage.right, slice), GoesOn || step > 0 || slice > 0);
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

  static KITCHEN_DEVICE int run_start(int run) { return 32 * run + lane_index() % 4 * 8; }
  // Where a run's column c of the lane's row r is among its sums.
  static KITCHEN_DEVICE constexpr int sum_at(int run, int r, int c) {
    return 16 * run + c / 2 * 4 + 2 * r + c % 2;
  }

  static KITCHEN_DEVICE void scale(float (&scaled)[kSums], const Sums& sums, const Epilogue::Row (&rows)[2],
                                   const ColumnTerms& terms) {
#pragma unroll
    for (int run = 0; run < Tile.columns / 32; ++run) {
      const auto of_column = load<Epilogue::Floats>(terms.scale + run_start(run));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int at = sum_at(run, i / 8, i % 8);
        scaled[at] = float(sums[at]) * (rows[i / 8].scale * of_column[i % 8]);
      }
    }
    pin(scaled);
  }

  template <class Sum>
  static KITCHEN_DEVICE void finish(const GemmOutput& output, const Sum (&sums)[kSums],
                                    const Epilogue::Row (&rows)[2], const ColumnTerms& terms,
                                    int first_column) {
    static_for<3>([&](auto code) KITCHEN_INLINE {
      constexpr Dtype kOut = Dtype(decltype(code)::value);
      if (output.dtype != kOut) return;
      if (output.residual) return finish_as<kOut, true>(output, sums, rows, terms, first_column);
      finish_as<kOut, false>(output, sums, rows, terms, first_column);
    });
  }

  template <Dtype Out, bool HasResidual, class Sum>
  static KITCHEN_DEVICE void finish_as(const GemmOutput& output, const Sum (&sums)[kSums],
                                       const Epilogue::Row (&rows)[2], const ColumnTerms& terms,
                                       int first_column) {
    const Epilogue epilogue{output, true, Out, HasResidual};
    const auto columns = [&](int run) KITCHEN_INLINE {
      const int n = run_start(run);
      const Epilogue::Floats ones = {{1, 1, 1, 1, 1, 1, 1, 1}};
      return Epilogue::Columns{
          epilogue.span(first_column + n), kLowRank ? ones : load<Epilogue::Floats>(terms.scale + n),
          load<Epilogue::Floats>(terms.bias + n), load<Epilogue::Floats>(terms.residual_scale + n)};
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
          Packed<Sum, 8> values;
#pragma unroll
          for (int c = 0; c < 8; ++c) values[c] = sums[sum_at(run, r, c)];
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
  static KITCHEN_DEVICE void multiply_tiles(const Args& args, Shared& shared) {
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
      // Left unset, they would count as live while their scaled copies are.
#pragma unroll
      for (int i = 0; i < (kLowRank ? kSums : 0); ++i) sums[i] = 0;
      if constexpr (E == Element::e4m3) {
        accumulate_in_parts(sums, shared, cursor, args.steps);
      } else {
        accumulate<E, false>(sums, shared, cursor, args.steps);
      }

      ColumnTerms& terms = shared.terms[group()][turn ^= 1];
      const auto own = pairs.widen(first_column + pair, raw);
      store(terms.scale + pair, own.scale);
      store(terms.bias + pair, own.bias);
      store(terms.residual_scale + pair, own.residual_scale);
      group_barrier(group());
      if constexpr (kLowRank) {
        float scaled[kSums];
        scale(scaled, sums, rows, terms);
        accumulate<Element::bf16, true>(scaled, shared, cursor, ceil_div(args.rank_bytes, kDepthBytes));
        finish(output, scaled, {{row, 1.0f}, {row + 8, 1.0f}}, terms, first_column);
      } else {
        finish(output, sums, rows, terms, first_column);
      }
    });
  }
};

}  // namespace kitchen::hopper

#define KITCHEN_HOPPER_TILE(name, element, Args, tile)                                         \
  KITCHEN_CLUSTER_KERNEL(gemm_hopper_##name##_##tile, kitchen::hopper::HopperTile::kThreads,   \
                         kitchen::hopper::HopperTile::kCluster, kitchen::hopper::Args) {       \
    constexpr kitchen::hopper::HopperTile kTile = kitchen::hopper::kHopperTiles[tile];         \
    kitchen::hopper::Gemm<kTile, kitchen::Element::element, kitchen::hopper::Args>::run(args); \
  }
#define KITCHEN_HOPPER_GEMM(...) KITCHEN_HOPPER_TILE(__VA_ARGS__, 0) KITCHEN_HOPPER_TILE(__VA_ARGS__, 1)

KITCHEN_HOPPER_GEMM(i8, i8, HopperGemmArgs)
KITCHEN_HOPPER_GEMM(low_rank, i8, HopperLowRankArgs)
KITCHEN_HOPPER_GEMM(e4m3, e4m3, HopperGemmArgs)
KITCHEN_HOPPER_GEMM(f16, f16, HopperGemmArgs)
KITCHEN_HOPPER_GEMM(bf16, bf16, HopperGemmArgs)
