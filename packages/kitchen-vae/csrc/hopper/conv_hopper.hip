// 3-D convolution on Hopper's own pipeline: TMA fills a ring of stages and wgmma drains it.
//
// Blocks are persistent. Each wave of one group issues one of a stage's copies, and two groups multiply half
// of the patch each. TMA fills what lies outside x with zeros, which is the padding. Moving down one tap of R
// moves one row down the staged patch, so three taps share one copy.
//
// In INT8 each of an Int8Image's patches is a batch item of its own, and one tile.
#include "hopper/args.h"
#include "int8/epilogue.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/hopper/wgmma.h"
#include "kitchen/mma/shared_tile.h"

namespace kitchen::vae::hopper {

template <PatchTile Tile, Element E, Dtype Out>
class PatchConv {
 public:
  static KITCHEN_DEVICE void run(const PatchArgs& args) {
    Shared& shared = large_shared<Shared>();
    static_assert(sizeof(Shared) <= Tile.shared_bytes());
    if (thread_index() == 0) {
      for (int stage = 0; stage < Tile.stages; ++stage) {
        shared.full[stage].initialize(1);
        shared.empty[stage].initialize(kMultiplyingThreads / kWaveSize);
      }
      shared.ahead.initialize(kGroupThreads / kWaveSize);
      publish_barriers();
    }
    block_barrier();
    if (thread_index() >= kMultiplyingThreads) {
      shrink_registers<56>();
      const int tap = shuffle((thread_index() - kMultiplyingThreads) / kWaveSize, 0) - 1;
      if (lane_index() == 0 && tap < args.stage_taps) copy_tiles(args, shared, tap);
    } else {
      grow_registers<224>();
      multiply_tiles(args, shared);
    }
  }

 private:
  static constexpr int kDepthBytes = PatchTile::kDepthBytes, kMultiplyingThreads = 2 * kGroupThreads;
  // A group's pixels, in products of 64.
  static constexpr int kParts = Tile.pixels / 128, kSums = Tile.filters / 2, kSlices = kDepthBytes / 32;
  // Neighbouring filters among a lane's sums.
  static constexpr int kRun = Tile.shuffled() ? 8 : 2;

  struct Stage {
    SharedTile<Tile.staged_pixels(), kDepthBytes> x;
    SharedTile<Tile.filters, kDepthBytes> weights[PatchTile::kMostTaps];
  };

  struct Shared {
    Stage stages[Tile.stages];
    Barrier full[Tile.stages], empty[Tile.stages];
    Barrier ahead;  // the first group has made its start on a tile
  };

  // A tile's first filter and first output pixel.
  struct Origin {
    int filter, x, y, frame, item;

    KITCHEN_DEVICE Origin(const PatchArgs& args, u32 index) {
      filter = args.columns.take(index) * Tile.filters;
      x = args.across.take(index) << args.width_log2;
      y = args.down.take(index) * (Tile.pixels >> args.width_log2);
      frame = args.frames.take(index);
      item = index;
    }
  };

  // The weights of one of each stage's taps, or x if `tap` is -1.
  static KITCHEN_DEVICE void copy_tiles(const PatchArgs& args, Shared& shared, int tap) {
    const auto& [extents, taps, strides, before] = args.geometry;
    Cursor<Tile.stages> cursor;
    for (int index = block_x(); index < args.tiles; index += args.blocks) {
      const Origin origin(args, index);
      const int frame = origin.frame * strides[0] - before[0], y = origin.y * strides[1] - before[1],
                x = origin.x * strides[2] - before[2];
      for (int t = 0; t < taps[0]; ++t) {
        for (int r = 0; r < taps[1]; r += args.stage_taps) {
          for (int s = 0; s < taps[2]; ++s) {
#pragma unroll 1
            for (int byte = 0; byte < args.channel_bytes; byte += kDepthBytes, cursor.advance()) {
              Stage& stage = shared.stages[cursor.stage];
              Barrier& full = shared.full[cursor.stage];
              shared.empty[cursor.stage].wait(cursor.parity ^ 1);
              const int depth = ((t * taps[1] + r + tap) * taps[2] + s) * args.channel_bytes + byte;
              if (tap < 0) {
                full.arrive_expecting(args.stage_bytes);
                copy_box(&stage.x, args.x, {byte, x + s, y + r, frame + t, origin.item}, full);
              } else if constexpr (Tile.shuffled()) {
                copy_box(&stage.weights[tap], args.weight, {depth, 0, 0, 0, origin.filter / 32}, full);
              } else {
                copy_box(&stage.weights[tap], args.weight, {depth, origin.filter}, full);
              }
            }
          }
        }
      }
    }
  }

  template <int Taps>
  static KITCHEN_DEVICE void accumulate(SumOf<E> (&sums)[kParts][kSums], const PatchArgs& args,
                                        Shared& shared, Cursor<Tile.stages>& cursor, int first_pixel) {
    const int* taps = args.geometry.taps;
    const int steps = taps[0] * (taps[1] / Taps) * taps[2] * ceil_div(args.channel_bytes, kDepthBytes);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      shared.full[cursor.stage].wait(cursor.parity);
      const Stage& stage = shared.stages[cursor.stage];
      begin_multiplies();
#pragma unroll
      for (int i = 0; i < Taps * kSlices * kParts; ++i) {
        const int tap = i / (kSlices * kParts), slice = i / kParts % kSlices, part = i % kParts;
        const Chunk* pixels = stage.x.at(first_pixel + (tap << args.width_log2) + 64 * part, 0, 0);
        multiply<E>(sums[part], describe<kDepthBytes>(pixels, slice),
                    describe<kDepthBytes>(&stage.weights[tap], slice), step > 0 || i >= kParts);
      }
      commit_multiplies();
      if (step + 1 == args.lag && first_pixel == 0 && lane_index() == 0) shared.ahead.arrive();
      wait_for_multiplies<1>();
      if (step > 0 && lane_index() == 0) shared.empty[previous].arrive();
      previous = cursor.stage;
    }
    wait_for_multiplies<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) pin(sums[part]);
    if (lane_index() == 0) shared.empty[previous].arrive();
  }

  static KITCHEN_DEVICE auto make_epilogue(const PatchArgs& args) {
    const ConvEpilogue<kRun> plain{args.output, Out, Tile.shuffled() || args.output.filters % 8 == 0};
    if constexpr (E == Element::i8) {
      return Int8Epilogue<kRun>{plain, args.scaling};
    } else {
      return plain;
    }
  }

  static KITCHEN_DEVICE void multiply_tiles(const PatchArgs& args, Shared& shared) {
    constexpr int kRows = 2 * kParts, kRuns = Tile.filters / (4 * kRun);
    const auto epilogue = make_epilogue(args);
    const int first_pixel = shuffle(thread_index() / kGroupThreads * 64 * kParts, 0);
    Cursor<Tile.stages> cursor;
    for (int index = block_x(), parity = 0; index < args.tiles; index += args.blocks, parity ^= 1) {
      const Origin origin(args, index);
      typename decltype(epilogue)::Row rows[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int pixel = first_pixel + r / 2 * 64 + wave_index() % 4 * 16 + r % 2 * 8 + lane_index() / 4;
        const int y = origin.y + (pixel >> args.width_log2),
                  x = origin.x + (pixel & ((1 << args.width_log2) - 1));
        rows[r] = epilogue.pixel(y < args.out_height && x < args.out_width, origin.item, origin.frame, y, x);
        // The epilogue has few waves to hide behind, so what it reads should be in cache by then.
        const int filter = origin.filter + lane_index() % 4 * 32;
        if (args.output.residual.data && rows[r].out && filter < args.output.filters) {
          prefetch(rows[r].residual + 2 * filter);
        }
      }
      // Out of step, each group multiplies during the other's epilogue.
      if (args.lag && first_pixel) shared.ahead.wait(parity);
      SumOf<E> sums[kParts][kSums];
      if (args.stage_taps == 3) {
        accumulate<3>(sums, args, shared, cursor, first_pixel);
      } else if (E == Element::i8 || args.stage_taps == 2) {
        accumulate<2>(sums, args, shared, cursor, first_pixel);
      } else {
        accumulate<1>(sums, args, shared, cursor, first_pixel);
      }

      // A run's residual is fetched before the one before is stored, which the compiler dare not do.
      typename RunSpan<kRun>::Raw residuals[2][kRows];
      const auto columns_of = [&](int run) KITCHEN_INLINE {
        return epilogue.columns(origin.filter + (4 * run + lane_index() % 4) * kRun);
      };
      const auto fetch = [&](int run) KITCHEN_INLINE {
#pragma unroll
        for (int r = 0; r < kRows; ++r) residuals[run % 2][r] = epilogue.fetch(rows[r], columns_of(run));
      };
      fetch(0);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto columns = columns_of(run);
        if (run + 1 < kRuns) fetch(run + 1);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          Packed<SumOf<E>, kRun> values;
#pragma unroll
          for (int c = 0; c < kRun; ++c)
            values[c] = sums[r / 2][2 * kRun * run + c / 2 * 4 + r % 2 * 2 + c % 2];
          epilogue.store(rows[r], columns, residuals[run % 2][r], values);
        }
      }
    }
  }
};

#define KITCHEN_PATCH_KERNEL(name, tile, element, out)                    \
  KITCHEN_KERNEL(conv_hopper_##name, PatchTile::kThreads, 1, PatchArgs) { \
    constexpr PatchTile kTile = kPatchTiles[tile];                        \
    PatchConv<kTile, Element::element, Dtype::out>::run(args);            \
  }
#define KITCHEN_PATCH_KERNELS(tile) \
  KITCHEN_PATCH_KERNEL(f16_##tile, tile, f16, f16) KITCHEN_PATCH_KERNEL(bf16_##tile, tile, bf16, bf16)

KITCHEN_PATCH_KERNELS(0)
KITCHEN_PATCH_KERNELS(1)
KITCHEN_PATCH_KERNELS(2)
KITCHEN_PATCH_KERNELS(3)
KITCHEN_PATCH_KERNELS(4)
KITCHEN_PATCH_KERNEL(i8_f16, 0, i8, f16)
KITCHEN_PATCH_KERNEL(i8_bf16, 0, i8, bf16)

}  // namespace kitchen::vae::hopper
