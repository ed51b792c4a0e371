// The inner loop of dense and sparse attention alike, for every family.
//
// A wave owns 16 query rows, in registers, and up to 128 output channels. The block has one tile of K and
// one of V in shared memory, and the next of each in registers: K is replaced while V is in use, and V
// while K is. The loop's `Work` says which tiles to visit and how to weigh them:
//
//   count()                            how many
//   tile(position)                     which; the same in every lane
//   keys(tile), values(tile), scales(tile)
//   weigh(sums, scales, tile, take)    calls take(weights), unless the tile is to be left out
//
// With 32 rows a wave, each read of a tile would serve twice. At D = 128 that takes over 256 registers even
// with Q in shared memory, leaves room for half the waves, and is modelled 4% slower on RDNA4.
#pragma once

#include "int8/average.h"

namespace kitchen::attention {

// What the policies' loads take: rows of bytes, in the patches that int8/args.h describes.
template <int RowBytes>
struct PatchedTile {
  const u8* bytes;

  KITCHEN_DEVICE const Chunk* at(int first, int row, int chunk) const {
    return reinterpret_cast<const Chunk*>(bytes + first * RowBytes + patch_offset(row, 16 * chunk, RowBytes));
  }
};

// Hands take(fragment, sums) each 16 columns of start + left(step) . tile^T. Eight registers' worth of the
// tile are multiplied while the next eight are read: left alone, the compiler reads far ahead and runs out of
// registers.
template <Element E, int Rows, int RowBytes, class Left, class Take>
KITCHEN_DEVICE void multiply_tile(Left left, const u8* tile, i32 start, Take take) {
  constexpr int kWidth = 32 / sizeof(Mma::Right), kSteps = RowBytes / 32,
                kTurns = Rows / 16 / kWidth * kSteps;
  Mma::Right right[2][kWidth];
  IntegerSums sums[kWidth];
  const auto read = [&](int turn) KITCHEN_INLINE {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      right[turn % 2][i] =
          Mma::load_right(PatchedTile<RowBytes>{tile}, 16 * (turn / kSteps * kWidth + i), turn % kSteps);
    }
  };
  read(0);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn + 1 < kTurns) read(turn + 1);
    const Mma::Left operand = left(turn % kSteps);
    schedule_barrier();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (turn % kSteps == 0) sums[i] = {{start, start, start, start, start, start, start, start}};
      Mma::multiply<E>(sums[i], operand, right[turn % 2][i]);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      needed(sums[i][0]);
      if (turn % kSteps == kSteps - 1) take(turn / kSteps * kWidth + i, sums[i]);
    }
    schedule_barrier();
  }
}

// Carries a tile from global to shared memory through registers, putting its rows in this family's order.
template <int Rows, int RowBytes, int Threads>
class Carrier {
 public:
  // source_row(row) is the stored row that belongs in `row` of shared memory, among 32.
  template <class SourceRow>
  KITCHEN_DEVICE explicit Carrier(SourceRow source_row) {
    const u32 wave = wave_index();
    const int first = wave / kChunkWaves * 32, byte = wave % kChunkWaves * 16;
    from_ = patch_offset(first + source_row(lane_index()), byte, RowBytes);
    to_ = opaque(patch_offset(first + lane_index(), byte, RowBytes));
  }

  KITCHEN_DEVICE void fetch(const void* tile) {
    from_ = opaque(from_);
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      held_[i] = load<Chunk>(static_cast<const u8*>(tile) + from_ + offset(i));
  }

  KITCHEN_DEVICE void deliver(u8* shared) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) store(shared + to_ + offset(i), held_[i]);
  }

 private:
  // A wave moves one chunk of 32 rows. The block's waves lie `kChunkWaves` abreast.
  static constexpr int kWaves = Threads / kWaveSize, kChunks = RowBytes / 16;
  static constexpr int kChunkWaves = lesser(kChunks & -kChunks, kWaves), kRowWaves = kWaves / kChunkWaves;
  static constexpr int kPasses = Rows * kChunks / Threads, kAcross = kChunks / kChunkWaves;
  static_assert(Rows % (32 * kRowWaves) == 0);

  static KITCHEN_DEVICE constexpr int offset(int pass) {
    return patch_offset(pass / kAcross * kRowWaves * 32, pass % kAcross * kChunkWaves * 16, RowBytes);
  }

  u32 from_, to_;
  Chunk held_[kPasses];
};

template <int D, int Rows>
struct Loop {
  static constexpr int kThreads = loop_threads(D, Rows), kChannels = lesser(D, 128);
  using Result = Average<kChannels>;
  // Where a lane's fragment is a whole row, the widest Q stays in shared memory.
  static constexpr bool kHoldsQ = D / 32 * sizeof(Mma::Left) <= 128;

  static KITCHEN_DEVICE int first_row() { return wave_index() % (Rows / 16u) * 16; }
  static KITCHEN_DEVICE int first_channel() {
    return D > kChannels ? wave_index() / (Rows / 16u) * kChannels : 0;
  }

  // `queries` is the block's first tile of Q, of which `rows` rows exist.
  template <class Work>
  static KITCHEN_DEVICE Result run(const i8* queries, int rows, Work& work) {
    static KITCHEN_SHARED Packed<u8, (kHoldsQ ? 2 : 3) * kTile * D> shared;
    u8 *const k_tile = shared.values, *const v_tile = k_tile + kTile * D;
    u8* const q_tile = kHoldsQ ? k_tile : v_tile + kTile * D;
    Result average;
    const int count = work.count();
    if (count == 0) return average;

    Carrier<kTile, D, kThreads> k(
        [](int row) KITCHEN_INLINE { return slot_of(key_at(row / 16, Mma::right_row(row % 16))); });
    Carrier<D, kTile, kThreads> v(
        [](int row) KITCHEN_INLINE { return slot_of((row & 16) + Mma::right_row(row % 16)); });
    // Past the end the last tile is fetched again, which costs less than a branch.
    const auto tile_at = [&](int position) KITCHEN_INLINE { return work.tile(lesser(position, count - 1)); };
    int tile = uniform(tile_at(0)), next = uniform(tile_at(1)), after_next = tile_at(2);
    k.fetch(work.keys(tile));
    v.fetch(work.values(tile));
    LaneScales scales[1] = {load_lane_scales(work.scales(tile))};

    Mma::Left q[D / 32];
    const auto read_q = [&](int step) KITCHEN_INLINE {
      return Mma::load_left(PatchedTile<D>{q_tile}, first_row(), step);
    };
#pragma unroll
    for (int at = 0; at < Rows * D; at += 16 * kThreads) {
      const int own = at + 16 * thread_index();
      store(q_tile + own, load<Chunk>(queries + (own < rows * D ? own : own - kTile * D)));
    }
    block_barrier();
#pragma unroll
    for (int step = 0; step < D / 32; ++step) q[step] = read_q(step);
    block_barrier();
    k.deliver(k_tile);
    k.fetch(work.keys(next));
    v.deliver(v_tile);
    v.fetch(work.values(next));
    block_barrier();

    for (int position = 0; position < count; ++position) {
      IntegerSums sums[kFragments];
      multiply_tile<Element::i8, kTile, D>(
          [&](int step) KITCHEN_INLINE { return kHoldsQ ? q[step] : read_q(step); }, k_tile, kScoreOriginBits,
          [&](int f, const IntegerSums& done) KITCHEN_INLINE {
// As eight values rather than one vector, they need no copying where the paths of weigh() meet.
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[f][i] = opaque(done[i]);
          });
      block_barrier();
      const int fetched = uniform(after_next);
      k.deliver(k_tile);
      after_next = tile_at(position + 3);
      k.fetch(work.keys(fetched));

      const LaneScales next_scales = load_lane_scales(work.scales(next));
      work.weigh(sums, scales, tile, [&](const Weights<1>& weights) KITCHEN_INLINE {
        add_values(average, weights, v_tile + first_channel() * kTile);
      });
      block_barrier();
      v.deliver(v_tile);
      v.fetch(work.values(fetched));
      tile = next, next = fetched, scales[0] = next_scales;
    }
    return average;
  }

 private:
  static KITCHEN_DEVICE void add_values(Result& average, const Weights<1>& weights, const u8* values) {
    const Gain gain = average.admit(weights);
    const Mma::Left p[] = {weights.operand(0), weights.operand(1)};
    multiply_tile<Element::u8, kChannels, kTile>([&](int step) KITCHEN_INLINE { return p[step]; }, values, 0,
                                                 [&](int f, const IntegerSums& done)
                                                     KITCHEN_INLINE { average.add(f, done, gain); });
  }
};

}  // namespace kitchen::attention
