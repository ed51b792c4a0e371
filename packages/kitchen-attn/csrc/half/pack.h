// Packs K, and V transposed, into the fragments that args.h describes.
//
// A thread takes 16 channels of the eight keys that make half of each row in a fragment of V.
//
// It also makes a NaN or an infinity reach just the queries that see its key. An infinity in K becomes a NaN,
// since a score of -inf would pass for a mask. Where keys can be hidden, one in V moves to K as well: a mask
// can replace a score, but no weight is small enough to hide a value.
#pragma once

#include "half/args.h"
#include "half/numbers.h"
#include "kitchen/mma/policy.h"

namespace kitchen::attention::exact {

using RowPairs = Packed<u32, 8>;

// The index, of 16, that `place` sends to `target`.
template <class Place>
KITCHEN_DEVICE constexpr int source_of(int target, Place place) {
  int index = 0;
  while (place(index) != target) ++index;
  return index;
}

// The column that an operand holds as its element `element`.
KITCHEN_DEVICE constexpr int column_at(int element) {
  return source_of(element, [](int column) { return Mma::operand_half(column); });
}

// The row of a right-hand fragment that gives the sums' column `column`.
KITCHEN_DEVICE constexpr int slot_for(int column) {
  return source_of(column, [](int slot) { return Mma::right_row(slot); });
}

// Zeros for a row that is null.
KITCHEN_DEVICE RowPairs read_row(const u16* row, int channel, int channels) {
  Packed<Chunk, 2> chunks = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (row && channel + 8 * i < channels) chunks[i] = load<Chunk>(row + channel + 8 * i);
  }
  return bit_cast<RowPairs>(chunks);
}

// A block's fragments pass through shared memory, so that each store fills whole cache lines.
class Staging {
 public:
  static constexpr int kFragments = kPackThreads / 2;

  KITCHEN_DEVICE explicit Staging(u32 fragment) : fragment_(fragment) {}

  KITCHEN_DEVICE Chunk* at(int, int slot, int half) const {
    static KITCHEN_SHARED Chunk storage[kFragments][32];
    return &storage[fragment_][(16 * half + slot) ^ fragment_ % 8];
  }

  // `ByLane` orders a fragment as the lanes hold it, and not as shared memory does.
  template <bool ByLane>
  static KITCHEN_DEVICE void write(u8* to, int fragments) {
    const int lane = lane_index();
    block_barrier();
#pragma unroll 4
    for (int i = wave_index(); i < fragments; i += kPackThreads / kWaveSize) {
      u8* const own = to + i * kFragmentBytes + lane * sizeof(Chunk);
      if constexpr (ByLane) {
        store(own, Mma::load_right(Staging(i), 0, 0));
      } else {
        store(own, load<Chunk>(Staging(i).at(0, lane % 16, lane / 16)));
      }
    }
  }

 private:
  u32 fragment_;
};

// rows_of(head, group) gives a function from (view, key of the sixteen) to that row, or null.
template <bool ByLane, class Args, class RowsOf>
KITCHEN_DEVICE void pack(const Args& args, RowsOf rows_of) {
  const i64 first = args.first_item + i64(block_x()) * kPackThreads;
  const int count = lesser<i64>(args.items - first, kPackThreads);
  const bool exists = thread_index() < count;
  const i64 item = first + thread_index();
  // There are fewer than 2^32 groups: each takes 4 KiB or more.
  const int step = item & (args.steps - 1);
  const u32 half_group = item >> lowest_bit(args.steps), half = half_group % 2, group = half_group / 2;
  const auto row_of = rows_of(group / args.groups, group % args.groups);
  const Staging staging((group * args.steps + step) % Staging::kFragments);

  RowPairs k[8], v[8];
  static_for<8>([&](auto i) KITCHEN_INLINE {
    constexpr int kLow = column_at(decltype(i)::value), kHigh = column_at(8 + decltype(i)::value);
    const auto read = [&](const auto& view) KITCHEN_INLINE {
      return read_row(exists ? row_of(view, half ? kHigh : kLow) : nullptr, 16 * step, args.channels);
    };
    k[i] = read(args.k), v[i] = read(args.v);
  });

  static_for<8>([&](auto i) KITCHEN_INLINE {
    const bool moves = args.hidden_keys && !all_finite(args.v.dtype, v[i]);
    if (moves) v[i] = {};
    if (moves || !all_finite(args.k.dtype, k[i])) k[i][0] = kNanPair;
    Packed<Chunk, 2> ordered;
    static_for<8>([&](auto pair) KITCHEN_INLINE {
      constexpr int kSource = column_at(2 * decltype(pair)::value) / 2;
      ordered[pair / 4][pair % 4] = k[i][kSource];
    });
    constexpr int kLow = slot_for(column_at(decltype(i)::value)),
                  kHigh = slot_for(column_at(8 + decltype(i)::value));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      store(staging.at(0, half ? kHigh : kLow, part), ordered[part]);
    }
  });

  Staging::write<ByLane>(args.keys + first / 2 * kFragmentBytes, count / 2);
  block_barrier();

  static_for<16>([&](auto slot) KITCHEN_INLINE {
    constexpr int kChannel = Mma::right_row(decltype(slot)::value), kByte = kChannel % 2 * 2;
    Chunk keys;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      keys[i] = pick_bytes<kByte, kByte + 1, kByte + 4, kByte + 5>(v[2 * i][kChannel / 2],
                                                                   v[2 * i + 1][kChannel / 2]);
    }
    store(staging.at(0, slot, half), keys);
  });
  Staging::write<ByLane>(args.values + first / 2 * kFragmentBytes, count / 2);
}

}  // namespace kitchen::attention::exact
