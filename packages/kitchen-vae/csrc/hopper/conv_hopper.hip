// 3-D convolution on Hopper's own pipeline: TMA fills a ring of stages and wgmma drains it.
//
// Blocks are persistent. Each wave of one group issues one of a stage's copies, and two groups multiply half
// of the patch each. TMA fills what lies outside x with zeros, which is the padding. Moving down one tap of R
// moves one row down the staged patch, so three taps share one copy.
//
// In INT8 each of an Int8Image's patches is a batch item of its own, and one tile.
#include "hopper/epilogue.h"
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
      publish_barriers();
    }
    block_barrier();
    if (thread_index() >= kMultiplyingThreads) {
      shrink_registers<56>();
      const int tap = shuffle((thread_index() - kMultiplyingThreads) / kWaveSize, 0) - 1;
      if (lane_index() == 0 && tap < args.stage_taps) copy_tiles(args, shared, tap);
    } else {
      grow_registers<224>();
      args.output.residual.data ? multiply_tiles<true>(args, shared) : multiply_tiles<false>(args, shared);
    }
  }

 private:
  static constexpr int kDepthBytes = PatchTile::kDepthBytes, kMultiplyingThreads = 2 * kGroupThreads;
  // A group's pixels, in products of 64.
  static constexpr int kParts = Tile.pixels / 128, kSums = Tile.filters / 2, kSlices = kDepthBytes / 32;

  struct Stage {
    SharedTile<Tile.staged_pixels(), kDepthBytes> x;
    SharedTile<Tile.filters, kDepthBytes> weights[PatchTile::kMostTaps];
  };

  struct Shared {
    Stage stages[Tile.stages];
    FilterTerms<Tile.filters> terms[2][2];  // by group, and for two tiles in turn
    Barrier full[Tile.stages], empty[Tile.stages];
  };

  static KITCHEN_DEVICE Origin origin_of(const PatchArgs& args, u32 index) {
    return {args.columns.take(index) * Tile.filters, args.across.take(index) << args.width_log2,
            args.down.take(index) * (Tile.pixels >> args.width_log2), args.frames.take(index), int(index)};
  }

  // The weights of one of each stage's taps, or x if `tap` is -1.
  static KITCHEN_DEVICE void copy_tiles(const PatchArgs& args, Shared& shared, int tap) {
    const auto& [extents, taps, strides, before] = args.geometry;
    Cursor<Tile.stages> cursor;
    for (int index = block_x(); index < args.tiles; index += args.blocks) {
      const Origin origin = origin_of(args, index);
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
      wait_for_multiplies<1>();
      if (step > 0 && lane_index() == 0) shared.empty[previous].arrive();
      previous = cursor.stage;
    }
    wait_for_multiplies<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) pin(sums[part]);
    if (lane_index() == 0) shared.empty[previous].arrive();
  }

  template <bool WithResidual>
  static KITCHEN_DEVICE void multiply_tiles(const PatchArgs& args, Shared& shared) {
    const int group = shuffle(thread_index() / kGroupThreads, 0), first_pixel = group * 64 * kParts;
    Cursor<Tile.stages> cursor;
    for (int index = block_x(), parity = 0; index < args.tiles; index += args.blocks, parity ^= 1) {
      PatchEpilogue<Tile, E, Out, WithResidual> epilogue(args, origin_of(args, index), first_pixel);
      SumOf<E> sums[kParts][kSums];
      if (args.stage_taps == 3) {
        accumulate<3>(sums, args, shared, cursor, first_pixel);
      } else if (E == Element::i8 || args.stage_taps == 2) {
        accumulate<2>(sums, args, shared, cursor, first_pixel);
      } else {
        accumulate<1>(sums, args, shared, cursor, first_pixel);
      }
      epilogue.finish(sums, shared.terms[group][parity], group);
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
