// Dense and sparse attention with Hopper's wgmma. The softmax, the biases and the output are the portable
// kernel's.
//
// A group of four waves owns 64 query rows and takes two tiles of keys a step: Q . K, the weights, P . V. It
// overlaps nothing itself. Three groups share a multiprocessor, and one's products hide behind the others'
// softmax: three blocks with a list of tiles each, or one dense block whose groups share their tiles. No
// registers are left for a copying wave, so waves 0 and 1 start the copies while they wait for a product.
#include "attention_work.h"
#include "kitchen/hopper/copy.h"
#include "kitchen/hopper/wgmma.h"

namespace kitchen::attention {
namespace {

using namespace hopper;

// wgmma's description of 32 bytes of each row of a tile in patches, from byte 32 * slice on.
template <int RowBytes>
KITCHEN_DEVICE u64 describe_patches(const void* tile, int slice) {
  constexpr u32 kNextPatch = 128 / 16, kNextRows = 8 * RowBytes / 16;
  return u64(kNextRows) << 32 |
         ((detail::shared_address(tile) & 0x3ffff) / 16 + (kNextPatch << 16) + 2 * kNextPatch * slice);
}

// True in one lane of the wave, which the compiler then knows to be alone.
KITCHEN_DEVICE bool elected() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// Where wgmma has element i of a policy's fragment.
KITCHEN_DEVICE constexpr int register_of(int fragment, int i) {
  return 8 * fragment + (i & 1) + (i & 2) * 2 + (i & 4) / 2;
}

template <int Count>
KITCHEN_DEVICE IntegerSums fragment_of(const i32 (&sums)[Count], int fragment) {
  IntegerSums result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result[i] = sums[register_of(fragment, i)];
  return result;
}

template <int D, int Rows>
struct Shared {
  static constexpr int kStages = hopper_stages(Rows), kTileBytes = kTile * D;

  u8 q[Rows * D];
  u8 tiles[2][kStages][2][kTileBytes];  // K, then V
  Four scales[kStages][2];
  Barrier q_full, full[2][kStages], empty[2][kStages];
};

template <int D, int Rows>
KITCHEN_DEVICE void attend(const AttendArgs& args) {
  using Memory = Shared<D, Rows>;
  static_assert(sizeof(Memory) <= hopper_shared_bytes(D, Rows));
  constexpr u32 kStages = Memory::kStages, kBytes = Memory::kTileBytes;
  // With several groups, a stage is refilled late enough that none has to wait for the slowest.
  constexpr int kK = 0, kV = 1, kAhead = Rows > kTile ? kStages - 1 : kStages;
  Memory& shared = large_shared<Memory>();
  const int wave = shuffle(wave_index(), 0);
  const BlockWork<D, Rows> work(args, 16 * wave);
  const int count = work.count(), steps = ceil_div(count, 2);
  // An odd count repeats its last tile, without weight.
  const auto tile_at = [&](int step, int i)
                           KITCHEN_INLINE { return work.tile(lesser(2 * step + i, count - 1)); };

  const auto fill = [&](int side, u32 step) KITCHEN_INLINE {
    if (wave != side || step >= steps) return;
    const int stage = step % kStages, tiles[] = {tile_at(step, 0), tile_at(step, 1)};
    shared.empty[side][stage].wait((step / kStages + 1) % 2);
    if (elected()) {
      Barrier& full = shared.full[side][stage];
      full.arrive_expecting(2 * kBytes + (side == kK ? 2 * sizeof(Four) : 0));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const void* from = side == kK ? static_cast<const void*>(work.keys(tiles[i])) : work.values(tiles[i]);
        copy_bytes(shared.tiles[side][stage][i], from, kBytes, full);
        if (side == kK) copy_bytes(&shared.scales[stage][i], work.scales(tiles[i]), sizeof(Four), full);
      }
    }
  };

  if (thread_index() == 0) {
    shared.q_full.initialize(1);
    for (int i = 0; i < 2 * kStages; ++i) {
      shared.full[i % 2][i / 2].initialize(1);
      shared.empty[i % 2][i / 2].initialize(Rows / 16);
    }
    publish_barriers();
    shared.q_full.arrive_expecting(work.rows() * D);
    copy_bytes(shared.q, work.queries(), work.rows() * D, shared.q_full);
  }
  block_barrier();
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    fill(kK, step);
    if (step) fill(kV, step - 1);
  }
  const Weigher weigher = work.weigher();
  const u8* q = shared.q + (16 * wave < work.rows() ? wave / 4 * kBytes : 0);
  Average<D> average;
  shared.q_full.wait(0);

  for (u32 step = 0; step < steps; ++step) {
    const int stage = step % kStages, parity = step / kStages % 2;
    i32 products[64];
#pragma unroll
    for (i32& sum : products) sum = kScoreOriginBits;
    pin(products);
    shared.full[kK][stage].wait(parity);
    begin_multiplies();
#pragma unroll
    for (int slice = 0; slice < D / 32; ++slice) {
      multiply<Element::i8>(products, describe_patches<D>(q, slice),
                            describe_patches<D>(shared.tiles[kK][stage], slice), true);
    }
    commit_multiplies();
    const LaneScales scales[] = {load_lane_scales(shared.scales[stage][0].values),
                                 load_lane_scales(shared.scales[stage][1].values)};
    fill(kV, step + kAhead - 1);
    wait_for_multiplies<0>();
    pin(products);

    IntegerSums sums[2 * kFragments];
#pragma unroll
    for (int f = 0; f < 2 * kFragments; ++f) sums[f] = fragment_of(products, f);
    Weights<2> weights =
        work.weigh(weigher, sums, scales, [&](int i) KITCHEN_INLINE { return tile_at(step, i); });
    if (lane_index() == 0) shared.empty[kK][stage].arrive();
    if (2 * step + 1 == count) {
#pragma unroll
      for (int f = kFragments; f < 2 * kFragments; ++f) weights.bytes[f] = {};
    }
    const PerRow gain = average.admit(weights);

    i32 weighted[D / 2];
    shared.full[kV][stage].wait(parity);
    begin_multiplies();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      multiply<Element::u8>(weighted, weights.operand(slice),
                            describe_patches<kTile>(shared.tiles[kV][stage][slice / 2], slice % 2),
                            slice > 0);
    }
    commit_multiplies();
    fill(kK, step + kAhead);
    wait_for_multiplies<0>();
    pin(weighted);
    if (lane_index() == 0) shared.empty[kV][stage].arrive();
#pragma unroll
    for (int f = 0; f < D / 16; ++f) average.add(f, fragment_of(weighted, f), gain);
  }
  work.finish(average, weigher, 0);
}

}  // namespace

#define KITCHEN_DEFINE(D, rows) \
  KITCHEN_KERNEL(attend_hopper_##D##x##rows, 2 * rows, 192 / rows, AttendArgs) { attend<D, rows>(args); }
KITCHEN_DEFINE(64, 64)
KITCHEN_DEFINE(96, 64)
KITCHEN_DEFINE(128, 64)
KITCHEN_DEFINE(64, 192)
KITCHEN_DEFINE(128, 192)

}  // namespace kitchen::attention
