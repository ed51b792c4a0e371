// Dense and sparse attention with Hopper's wgmma. The softmax, the biases and the output are the portable
// kernel's.
//
// A block is one group of four waves. It owns 64 query rows and takes one or two tiles of keys a step: Q . K,
// the weights, P . V. It overlaps nothing itself: three blocks share a multiprocessor, and one's products
// hide behind the others' softmax. No registers are left for a copying wave, so the waves start the copies
// while they wait for a product. Blocks of three groups that share their tiles were 4 to 10% slower on an
// H100 and an H200, at 16384 to 32768 dense keys.
#include "hopper/args.h"
#include "hopper/fragments.h"
#include "int8/work.h"
#include "kitchen/hopper/copy.h"

namespace kitchen::attention {
namespace {

using namespace hopper;

// wgmma's description of 32 bytes of each row of a tile in patches, from byte 32 * slice on. `start` is the
// tile's address in shared memory, divided by 16.
template <int RowBytes>
KITCHEN_DEVICE u64 describe_patches(u32 start, int slice) {
  constexpr u32 kNextPatch = 128 / 16, kNextRows = 8 * RowBytes / 16;
  return u64(kNextRows) << 32 | (start + (kNextPatch << 16) + 2 * kNextPatch * slice);
}

// True in one lane of the wave, which the compiler then knows to be alone.
KITCHEN_DEVICE bool elected() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

template <int D, int Tiles>
struct Shared {
  u8 tiles[2][kHopperStages][Tiles][kTile * D];  // K, then V
  u8 q[kTile * D];
  Four scales[kHopperStages][Tiles];
  Barrier q_full, full[2][kHopperStages], empty[2][kHopperStages];
};

template <int D, int Tiles, bool Sparse>
KITCHEN_DEVICE void attend(const AttendArgs& args) {
  static_assert(sizeof(Shared<D, Tiles>) <= hopper_shared_bytes(D, Tiles));
  constexpr u32 kStages = kHopperStages, kBytes = kTile * D;
  constexpr int kK = 0, kV = 1, kChannels = lesser(D, 128);
  Shared<D, Tiles>& shared = large_shared<Shared<D, Tiles>>();
  const int wave = shuffle(wave_index(), 0);
  const BlockWork<D, kTile, Sparse, !Sparse> work(args, 16 * wave);
  if (!work.exists()) return;
  const int count = work.count(), steps = ceil_div(count, Tiles);
  // An odd count repeats its last tile, without weight.
  const auto tile_at = [&](int step, int i)
                           KITCHEN_INLINE { return work.tile(lesser(Tiles * step + i, count - 1)); };

  // Each tile of a step has a wave for its K and one for its V.
  const auto fill = [&](int side, u32 step) KITCHEN_INLINE {
    const int i = wave - 2 * side;
    if (u32(i) >= Tiles || step >= steps) return;
    const int stage = step % kStages, tile = tile_at(step, i);
    shared.empty[side][stage].wait((step / kStages + 1) % 2);
    if (elected()) {
      Barrier& full = shared.full[side][stage];
      full.arrive_expecting(kBytes + (side == kK ? sizeof(Four) : 0));
      const void* from = side == kK ? static_cast<const void*>(work.keys(tile)) : work.values(tile);
      copy_bytes(shared.tiles[side][stage][i], from, kBytes, full);
      if (side == kK) copy_bytes(&shared.scales[stage][i], work.scales(tile), sizeof(Four), full);
    }
  };

  if (thread_index() == 0) {
    shared.q_full.initialize(1);
    for (int i = 0; i < 2 * kStages; ++i) {
      shared.full[i % 2][i / 2].initialize(Tiles);
      shared.empty[i % 2][i / 2].initialize(kGroupThreads / kWaveSize * (i % 2 == kK ? kScalesPerTile : 1));
    }
    publish_barriers();
    shared.q_full.arrive_expecting(kBytes);
    copy_bytes(shared.q, work.queries(), kBytes, shared.q_full);
  }
  const RowScales row_scales = work.row_scales();
  block_barrier();
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    fill(kK, step);
    if (step + 1 < kStages) fill(kV, step);
  }
  const u32 base = (detail::shared_address(&shared) & 0x3ffff) / 16;
  const auto start_of = [&](int side, u32 stage) KITCHEN_INLINE {
    return base + (side * kStages + stage) * (Tiles * kBytes / 16);
  };
  // Only the lanes that report a stage of K empty may read it.
  const bool reads_scales = lane_index() < kScalesPerTile;
  Average<D> average;
  shared.q_full.wait(0);

  for (u32 step = 0; step < steps; ++step) {
    const int stage = step % kStages, parity = step / kStages % 2;
    i32 products[32 * Tiles];
#pragma unroll
    for (i32& sum : products) sum = kScoreOriginBits;
    pin(products);
    shared.full[kK][stage].wait(parity);
    begin_multiplies();
#pragma unroll
    for (int slice = 0; slice < D / 32; ++slice) {
      multiply<Element::i8>(products, describe_patches<D>(start_of(2, 0), slice),
                            describe_patches<D>(start_of(kK, stage), slice), true);
    }
    commit_multiplies();
    LaneScales scales[Tiles];
#pragma unroll
    for (int i = 0; i < Tiles; ++i) {
      const float own = reads_scales ? shared.scales[stage][i][lane_index()] : 0;
      scales[i][0] = bit_cast<float>(shuffle(bit_cast<u32>(own), lane_first_key() / 4));
    }
    fill(kV, step + kStages - 1);
    wait_for_multiplies<0>();
    pin(products);

    IntegerSums sums[Tiles * kFragments];
#pragma unroll
    for (int f = 0; f < Tiles * kFragments; ++f) sums[f] = fragment_of(products, f);
    const auto weights = work.weigh(
        row_scales, sums, scales, [&](int i) KITCHEN_INLINE { return tile_at(step, i); },
        Tiles == 2 && 2 * step + 1 == count);
    if (reads_scales) shared.empty[kK][stage].arrive();
    const Gain gain = average.admit(weights);

    shared.full[kV][stage].wait(parity);
#pragma unroll
    for (int first = 0; first < D; first += kChannels) {
      i32 weighted[kChannels / 2];
      begin_multiplies();
#pragma unroll
      for (int slice = 0; slice < 2 * Tiles; ++slice) {
        const u32 values = start_of(kV, stage) + (slice / 2 * kBytes + first * kTile) / 16;
        multiply<Element::u8>(weighted, weights.operand(slice), describe_patches<kTile>(values, slice % 2),
                              slice > 0);
      }
      commit_multiplies();
      if (first + kChannels == D) fill(kK, step + kStages);
      wait_for_multiplies<0>();
      pin(weighted);
      if (first + kChannels == D && lane_index() == 0) shared.empty[kV][stage].arrive();
#pragma unroll
      for (int f = 0; f < kChannels / 16; ++f) average.add(first / 16 + f, fragment_of(weighted, f), gain);
    }
  }
  work.finish(average, row_scales, 0);
}

}  // namespace

// The `dense` kernels take a mask in place of lists, and one tile a step.
#define KITCHEN_DEFINE(kind, D, sparse)                  \
  KITCHEN_KERNEL(attend_hopper_##kind##D, kGroupThreads, \
                 D > 128            ? 2                  \
                 : D > 64 || sparse ? 3                  \
                                    : 4,                 \
                 AttendArgs) {                           \
    attend<D, hopper_tiles(D, sparse), sparse>(args);    \
  }
KITCHEN_DEFINE(, 64, true)
KITCHEN_DEFINE(, 96, true)
KITCHEN_DEFINE(, 128, true)
KITCHEN_DEFINE(, 256, true)
KITCHEN_DEFINE(dense_, 64, false)
KITCHEN_DEFINE(dense_, 128, false)
KITCHEN_DEFINE(dense_, 256, false)

}  // namespace kitchen::attention
