// The image quantizer in one pass. Hopper has too few vector lanes for its memory to compute each value
// twice.
//
// A thread keeps one pixel's group of 64 channels in registers, so the rotation never leaves it. A block
// holds one group of a patch, and a cluster the whole patch. TMA fetches the next patch meanwhile.
#include "hopper/args.h"
#include "int8/quantizer.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/mma/shared_tile.h"
#include "norm/affine.h"

namespace kitchen::vae::hopper {
namespace {

constexpr int kRuns = kGroupChannels / kQuantizerRun;

struct Shared {
  SharedTile<kPatchThreads, 2 * kGroupChannels> x[2];
  SharedTile<kPatchThreads, kGroupChannels> codes;
  Packed<float, kGroupChannels> means, scales, biases;
  Barrier full[2], measured[kMostBlockPatches];
  u32 largest[kMostBlockPatches];  // the bits of magnitudes, which order as they do
};
static_assert(sizeof(Shared) <= kQuantizerSharedBytes);

// silu(2 h), with one special function in place of two.
KITCHEN_DEVICE float silu_of_twice(float h) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(h));
  return fma(h, tanh, h);
}

// atomic_max() on this word's twin in a block of the cluster. Its four bytes count on the twin of `done`.
KITCHEN_DEVICE void raise_in_block(u32& word, Barrier& done, int rank, u32 value) {
  asm volatile(
      "{ .reg .b32 word, done; mapa.shared::cluster.u32 word, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
      "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.u32 [word], %3, [done]; "
      "}" ::"r"(detail::shared_address(&word)),
      "r"(done.address()), "r"(rank), "r"(value)
      : "memory");
}

struct Corner {
  int x, y;

  KITCHEN_DEVICE Corner(const PatchGrid& grid, u32 patch)
      : x(grid.across.take(patch) * grid.patch_width - 1), y(patch * grid.patch_height - 1) {}
};

template <int Groups>
KITCHEN_DEVICE void quantize(const QuantizerArgs& args, Dtype dtype) {
  constexpr int kChannels = Groups * kGroupChannels;
  Shared& shared = large_shared<Shared>();
  const int item = block_y(), first_channel = block_x() % Groups * kGroupChannels, pixel = thread_index();
  const int first = block_x() / Groups * args.block_patches;
  const int count = lesser(args.block_patches, args.patches - first);
  const auto copy = [&](int turn) KITCHEN_INLINE {
    const Corner corner(args.grid, first + turn);
    Barrier& full = shared.full[turn % 2];
    full.arrive_expecting(args.pixels * 2 * kGroupChannels);
    copy_box(&shared.x[turn % 2], args.x, {2 * first_channel, corner.x, corner.y, item}, full);
  };
  if (pixel == kPatchThreads - 1) {
    for (Barrier& full : shared.full) full.initialize(1);
    for (Barrier& measured : shared.measured) measured.initialize(1);
    publish_barriers();
    copy(0);
    for (Barrier& measured : shared.measured)
      measured.arrive_expecting(4 * Groups * kPatchThreads / kWaveSize);
  }
  if (pixel < kGroupChannels) {
    const Affine<1> affine(args.affine, args.affine.stats, item, 0, first_channel + pixel);
    const float factor = args.silu ? 0.5f : 1;
    shared.means[pixel] = affine.mean[0];
    shared.scales[pixel] = affine.scale[0] * factor;
    shared.biases[pixel] = affine.bias[0] * factor;
    shared.largest[pixel % kMostBlockPatches] = 0;
  }
  cluster_barrier();

#pragma unroll 1
  for (int turn = 0; turn < count; ++turn) {
    // Every wave has measured the last patch, so it has finished with the other buffer.
    if (pixel == kPatchThreads - 1 && turn + 1 < count) copy(turn + 1);
    shared.full[turn % 2].wait(turn / 2 % 2);
    QuantizerRun runs[kRuns];
#pragma unroll
    for (int channel = 0; channel < kGroupChannels; channel += 8) {
      const auto x = unpack_all<8>(dtype, load<Chunk>(shared.x[turn % 2].at(0, pixel, channel / 8)));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int c = channel + i;
        runs[c / kQuantizerRun][c % kQuantizerRun] =
            fma(x[i] - shared.means[c], shared.scales[c], shared.biases[c]);
      }
    }
    if (args.silu) {
#pragma unroll
      for (int c = 0; c < kGroupChannels; ++c) {
        float& value = runs[c / kQuantizerRun][c % kQuantizerRun];
        value = silu_of_twice(value);
      }
    }
    float largest[kRuns];
#pragma unroll
    for (QuantizerRun& run : runs) run = rotated_run<16>(run);
#pragma unroll
    for (int i = 0; i < kQuantizerRun; ++i) reflect(runs[0][i], runs[1][i], runs[2][i], runs[3][i]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) largest[run] = largest_of(0, runs[run]);

    const Corner corner(args.grid, first + turn);
    u32 row = pixel;
    const u32 x = corner.x + args.padded_width.take(row), y = corner.y + row;
    const bool inside = pixel < args.pixels && x < u32(args.grid.width) && y < u32(args.grid.height);
    const float own =
        max_magnitude(max_magnitude(largest[0], largest[1]), max_magnitude(largest[2], largest[3]));
    const u32 of_wave = __reduce_max_sync(~0u, inside ? bit_cast<u32>(own) : 0);
    if (lane_index() < Groups)
      raise_in_block(shared.largest[turn], shared.measured[turn], lane_index(), of_wave);
    shared.measured[turn].wait(0);

    const float scale = scale_for(bit_cast<float>(shared.largest[turn])), factor = inside ? 1 / scale : 0;
    const i64 patch = i64(item) * args.patches + first + turn;
    if (pixel == 0 && first_channel == 0) args.scales[patch] = scale;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      store(shared.codes.at(0, pixel, kRuns - 1 - run), encoded(runs[run], factor));
    // Through shared memory, so that four lanes write a pixel's 64 bytes together.
    wave_barrier();
    const int first_row = pixel - lane_index() + lane_index() / kRuns, chunk = lane_index() % kRuns;
    u8* codes = args.codes + (patch * args.pixels + first_row) * kChannels + first_channel + 16 * chunk;
#pragma unroll
    for (int step = 0; step < kWaveSize; step += kWaveSize / kRuns) {
      const Chunk run = load<Chunk>(shared.codes.at(step, first_row, chunk));
      if (first_row + step < args.pixels) store(codes + step * kChannels, run);
    }
  }
}

}  // namespace

#define KITCHEN_QUANTIZER(dtype, groups)                                                                  \
  extern "C" __global__ __launch_bounds__(kPatchThreads, 2) __cluster_dims__(                             \
      groups, 1, 1) void quantize_hopper_##dtype##_##groups(const __grid_constant__ QuantizerArgs args) { \
    quantize<groups>(args, Dtype::dtype);                                                                 \
  }
#define KITCHEN_QUANTIZERS(groups) KITCHEN_QUANTIZER(f16, groups) KITCHEN_QUANTIZER(bf16, groups)

KITCHEN_QUANTIZERS(2)
KITCHEN_QUANTIZERS(4)
KITCHEN_QUANTIZERS(8)

}  // namespace kitchen::vae::hopper
