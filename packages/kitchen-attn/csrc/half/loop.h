// The loop of exact attention, for every family: out = softmax(scores of Q . K) V.
//
// A wave holds 16 or 32 queries and their sums in registers. The widest heads are cut into slices of
// channels, a wave to each, and those waves add up their products of Q and K in shared memory. The block has
// one tile of K and one of V there: K is replaced while V is in use, and V while K is.
//
// The loop's `Work` says what a block attends to. Its rows count from the block's first.
//
//   channels(), scale()
//   query(row), output(row)            where a row is; output is null for one that does not exist
//   store_lse(row, lse)
//   count()                            how many tiles, at least one
//   keys(tile), values(tile)           where they are, packed
//   add_mask(scores, tile, first_row)  to the scores of 16 rows; -inf hides a key
//   is_plain(tile)                     whether that would change none of the wave's; the same in every lane
//   prepare(tile)                      starts any load that is_plain will need
//   sees_any()                         whether the wave has anything to do with the tile that was prepared
//   hide(products, first_row)          may replace products by -inf, and still call the tile plain
#pragma once

#include "half/output.h"
#include "half/queries.h"
#include "half/softmax.h"

namespace kitchen::attention::exact {

// Carries up to `Slots` tiles from global to shared memory through registers.
template <int Bytes, int Threads, int Slots>
class Carrier {
 public:
  KITCHEN_DEVICE void fetch(int slot, const u8* tile) {
    own_ = opaque(own_);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) held_[slot][i] = load<Chunk>(tile + own_ + i * kPassBytes);
  }

  KITCHEN_DEVICE void deliver(int slot, void* shared) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) store(static_cast<u8*>(shared) + own_ + i * kPassBytes, held_[slot][i]);
  }

 private:
  // A wave's part is one stretch, so that its passes differ by what an instruction's offset field holds.
  static constexpr int kPassBytes = kWaveSize * sizeof(Chunk), kPasses = Bytes / Threads / sizeof(Chunk);
  static_assert(Bytes % (Threads * sizeof(Chunk)) == 0);

  u32 own_ = wave_index() * kPasses * kPassBytes + lane_index() * sizeof(Chunk);
  Chunk held_[Slots][kPasses];
};

template <Element E, int D>
class Loop {
 public:
  static KITCHEN_DEVICE int first_row() { return wave_index() / unsigned(kSlices) * kWaveRows; }

  template <class Work>
  static KITCHEN_DEVICE void run(Work work) {
    static KITCHEN_SHARED Tile k_tile, v_tile;
    const int count = work.count(), wave_row = first_row();
    // Past the end the last tile is fetched again, which costs less than a branch.
    const auto ahead = [&](int tile) KITCHEN_INLINE { return lesser(tile, count - 1); };
    Carrier<kTileBytes, kThreads, kSlots> carrier;
    constexpr int kK = 0, kV = kSlots - 1;
    carrier.fetch(kK, work.keys(0));
    if (kSlots == 2) carrier.fetch(kV, work.values(0));

    const Scale scale(work.scale());
    // Twice: RDNA's compiler keeps the outcome of a test that has two uses in a vector register.
    const Slice slice(work.channels()), v_slice(uniform(opaque(work.channels())));
    Rows rows[kRowGroups];
    OwnQueries q[kRowGroups];
#pragma unroll
    for (int g = 0; g < kRowGroups; ++g) {
      rows[g].total = q[g].read(
          [&](int row) KITCHEN_INLINE { return work.query(wave_row + 16 * g + row) + 16 * slice.first; },
          work.channels() - 16 * slice.first);
    }
    carrier.deliver(kK, k_tile);
    carrier.fetch(kK, kSlots == 2 ? work.keys(ahead(1)) : work.values(0));
    block_barrier();

    const Fragment zeros = make_zeros();
    for (int tile = 0; tile < count; ++tile) {
      work.prepare(tile);
      // Left unset by a tile that is passed over, they would count as live through the whole loop.
      Fragment products[kRowGroups][kKeyGroups] = {};
      Mma::Left left[kRowGroups];
      const bool sees_any = work.sees_any();
      if (sees_any)
        for_each_fragment(k_tile, slice, [&](int step, int group, const Mma::Right& keys) KITCHEN_INLINE {
#pragma unroll
          for (int g = 0; g < kRowGroups; ++g) {
            if (group == 0) left[g] = q[g].operand(step);
            if (step == 0) products[g][group] = zeros;
            Mma::multiply<E>(products[g][group], left[g], keys);
            needed(bit_cast<u32>(products[g][group][0]));
          }
        });
      if constexpr (kSlices > 1) offer(products[0][0]);
      carrier.deliver(kV, v_tile);
      carrier.fetch(kV, kSlots == 2 ? work.values(ahead(tile + 1)) : work.keys(ahead(tile + 1)));
      block_barrier();

      if constexpr (kSlices > 1) add_other_slice(products[0][0]);
      if (sees_any) {
        // The first tile sets the references.
        const bool plain = work.is_plain(tile) && tile > 0;
        SumHalves halves[kRowGroups][kKeyGroups];
#pragma unroll
        for (int g = 0; g < kRowGroups; ++g) {
          work.hide(products[g], wave_row + 16 * g);
          rows[g].weigh(halves[g], products[g], scale, plain,
                        [&](auto& scores) KITCHEN_INLINE { work.add_mask(scores, tile, wave_row + 16 * g); });
        }
        Mma::Left weights[kRowGroups][kKeyGroups];
#pragma unroll
        for (int i = 0; i < kRowGroups * kKeyGroups; ++i) {
          weights[i / kKeyGroups][i % kKeyGroups] =
              Mma::halves_to_left(halves[i / kKeyGroups][i % kKeyGroups]);
        }
        for_each_fragment(v_tile, v_slice, [&](int step, int group, const Mma::Right& values) KITCHEN_INLINE {
#pragma unroll
          for (int g = 0; g < kRowGroups; ++g) {
            Mma::multiply<E>(rows[g].sums[step], weights[g][group], values);
            needed(bit_cast<u32>(rows[g].sums[step][0]));
          }
        });
      }
      carrier.deliver(kK, k_tile);
      carrier.fetch(kK, kSlots == 2 ? work.keys(ahead(tile + 2)) : work.values(ahead(tile + 1)));
      block_barrier();
    }

    if constexpr (kSlices > 1) share_nans(rows[0].total);
#pragma unroll
    for (int g = 0; g < kRowGroups; ++g)
      write_rows(rows[g], work, wave_row + 16 * g, slice.first, slice.count);
  }

 private:
  static constexpr int kThreads = shape_for(D).threads(), kTileBytes = shape_for(D).tile_bytes();
  static constexpr int kWaveRows = shape_for(D).wave_rows, kSlices = shape_for(D).slices;
  static constexpr int kRowGroups = kWaveRows / 16, kKeyGroups = shape_for(D).keys / 16;
  static constexpr int kSteps = D / 16 / kSlices;
  static_assert(kSlices == 1 || (kSlices == 2 && kRowGroups * kKeyGroups == 1));

  // With 256 channels a wave has few registers left, so K and V take turns in one slot of the carrier.
  static constexpr bool kWide = kSteps > 8;
  static constexpr int kSlots = kWide ? 1 : 2;
  static constexpr int kReadAhead = sizeof(Mma::Left) > sizeof(Chunk) ? 1 : kWide ? 2 : 3;
  // Ragged heads skip their empty steps, this many at a time.
  static constexpr int kStride = kWide ? 2 : 1;

  using Rows = Softmax<E, kKeyGroups, kSteps>;
  using Tile = PackedFragment[kKeyGroups][D / 16];
  using OwnQueries = Queries<E, kSteps, kThreads>;

  // What a wave offers to the other slice: two runs of four floats from each lane.
  using Offers = Four[2][kThreads];

  // A kernel that has no slices takes no memory for this.
  static KITCHEN_DEVICE Offers& offers() {
    static KITCHEN_SHARED Offers storage;
    return storage;
  }

  // The steps of 16 channels that this wave takes.
  struct Slice {
    int count, first;

    KITCHEN_DEVICE explicit Slice(int channels)
        : count(ceil_div<u32>(channels, 16 * kSlices * kStride) * kStride),
          first(wave_index() % unsigned(kSlices) * count) {}

    // Half of the steps are always taken: a narrower head has another kernel.
    KITCHEN_DEVICE bool ends_before(int step) const {
      return step >= kSteps / 2 + (D > 64) && step % kStride == 0 && step >= count;
    }
  };

  // RDNA3's instruction takes them from registers, which the compiler would clear again for every tile.
  static KITCHEN_DEVICE Fragment make_zeros() {
    Fragment zeros = {};
    if constexpr (sizeof(Mma::Right) > sizeof(Chunk) && !kWide) {
#pragma unroll
      for (float& zero : zeros.values) zero = settled(zero);
    }
    return zeros;
  }

  // Calls body(step, group, fragment). Left alone, the compiler reads far ahead and runs out of registers.
  template <class Body>
  static KITCHEN_DEVICE void for_each_fragment(const Tile& tile, const Slice& slice, Body body) {
    Mma::Right ring[kReadAhead + 1];
#pragma unroll
    for (int turn = -kReadAhead; turn < kSteps * kKeyGroups; ++turn) {
      if (turn > 0 && turn % kKeyGroups == 0 && slice.ends_before(turn / kKeyGroups)) break;
      if (const int next = turn + kReadAhead; next < kSteps * kKeyGroups) {
        const PackedFragment* row = tile[next % kKeyGroups] + slice.first;
        ring[next % (kReadAhead + 1)] = Mma::load_right(row[next / kKeyGroups], 0, 0);
      }
      schedule_barrier();
      if (turn >= 0) body(turn / kKeyGroups, turn % kKeyGroups, ring[turn % (kReadAhead + 1)]);
      schedule_barrier();
    }
  }

  static KITCHEN_DEVICE void offer(const Fragment& own) {
    const auto parts = bit_cast<Packed<Four, 2>>(own);
#pragma unroll
    for (int i = 0; i < 2; ++i) store(&offers()[i][thread_index()], parts[i]);
  }

  static KITCHEN_DEVICE void add_other_slice(Fragment& own) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto other = load<Four>(&offers()[i][thread_index() ^ kWaveSize]);
#pragma unroll
      for (int c = 0; c < 4; ++c) own[4 * i + c] += other[c];
    }
  }

  // Each wave has seen only its own slice of a query.
  static KITCHEN_DEVICE void share_nans(PerRow& total) {
    Fragment zero_or_nan = {};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) zero_or_nan[r] = total[r] - total[r];
    offer(zero_or_nan);
    block_barrier();
    add_other_slice(zero_or_nan);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) total[r] += zero_or_nan[r];
  }
};

}  // namespace kitchen::attention::exact
