// Decodes runs of a PackedMatrix whose format gives INT8 codes, in the manner of decode.h.
#pragma once

#include "kitchen/packed/decode.h"

namespace kitchen::packed {

template <class Level>
KITCHEN_DEVICE u32 four_codes(float step, Level level) {
  Packed<float, 4> steps;
#pragma unroll
  for (int i = 0; i < 4; ++i) steps[i] = fmin(fmax(level(i) * step, -127.0f), 127.0f);
  return pack_i8(steps);
}

template <Packing P>
KITCHEN_DEVICE Chunk read_planes(const u8* row, u32 run, u32 runs) {
  if constexpr (P == Packing::w3a8) {
    return with_high_bits(spread_pairs(load<u32>(row + 4 * run)),
                          spread_bits(load<u16>(row + 4 * runs + 2 * run)), 2);
  }
  const Chunk low = spread_nibbles(row + 8 * run);
  if constexpr (P == Packing::w5a8)
    return with_high_bits(low, spread_bits(load<u16>(row + 8 * runs + 2 * run)), 4);
  if constexpr (P == Packing::w6a8)
    return with_high_bits(low, spread_pairs(load<u32>(row + 8 * runs + 4 * run)), 4);
  return low;
}

// Up to sixteen levels are looked up among their codes at the run's step. An e4m3 step is one of 256, so the
// block works those tables out once.
class IntegerReader {
 public:
  // All the block's threads come here.
  KITCHEN_DEVICE IntegerReader(const PackedMatrix& matrix, int threads) : matrix_(matrix) {
    if (!has_tables()) return;
#pragma unroll 1
    for (int step = thread_index(); step < 256; step += threads) {
      store(tables() + step, table_at(Fp8<Dtype::e4m3>::decode(step)[0]));
    }
    block_barrier();
  }

  template <int Count>
  KITCHEN_DEVICE void read(const Place (&places)[Count], Chunk (&runs)[Count]) const {
    u32 steps[Count] = {};
    const auto read_steps = [&](const auto* all) KITCHEN_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        steps[i] = all[u64(places[i].row) * matrix_.scale_pitch + group_of(matrix_, places[i].run)];
      }
    };
    if (matrix_.packing != Packing::int4) {
      matrix_.scale_dtype == Dtype::f32 ? read_steps(reinterpret_cast<const u32*>(matrix_.scales))
                                        : read_steps(matrix_.scales);
    }
    with_packing<Packing::int4, Packing::w6a8>(matrix_, [&](auto packing) KITCHEN_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const u8* const row = matrix_.data + u64(places[i].row) * matrix_.row_bytes;
        runs[i] = read_planes<Packing(decltype(packing)::value)>(row, places[i].run, matrix_.runs);
      }
    });
    const auto change = [&](auto of_run) KITCHEN_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) runs[i] = of_run(runs[i], steps[i]);
    };
    if (matrix_.packing == Packing::int4) {
      change([](const Chunk& run, u32) KITCHEN_INLINE {
        return each_word(run, [](u32 word, int) KITCHEN_INLINE { return sign_extended(word); });
      });
    } else if (has_tables()) {
      change([](const Chunk& run, u32 step)
                 KITCHEN_INLINE { return looked_up(run, load<Chunk>(tables() + step)); });
    } else if (matrix_.extra) {
      change([&](const Chunk& run, u32 step)
                 KITCHEN_INLINE { return looked_up(run, table_at(value_of(step))); });
    } else {
      change([&](const Chunk& run, u32 step) KITCHEN_INLINE { return evenly_spaced(run, value_of(step)); });
    }
  }

 private:
  static KITCHEN_DEVICE Chunk* tables() {
    static KITCHEN_SHARED Chunk storage[256];
    return storage;
  }

  static KITCHEN_DEVICE Chunk looked_up(const Chunk& run, const Chunk& table) {
    return each_word(run, [&](u32 word, int) KITCHEN_INLINE { return look_up(table, word); });
  }

  KITCHEN_DEVICE bool has_tables() const {
    return (matrix_.packing == Packing::w3a8 || matrix_.packing == Packing::w4a8) &&
           matrix_.scale_dtype != Dtype::f32;
  }

  KITCHEN_DEVICE int levels() const { return 8 << (int(matrix_.packing) - int(Packing::w3a8)); }

  KITCHEN_DEVICE float value_of(u32 step) const {
    return matrix_.scale_dtype == Dtype::f32 ? bit_cast<float>(step) : Fp8<Dtype::e4m3>::decode(step)[0];
  }

  KITCHEN_DEVICE Chunk evenly_spaced(const Chunk& run, float step) const {
    // As the low byte of 2^23, a code is a float.
    const float middle = 0x1p23f + float(levels() / 2);
    return each_word(run, [&](u32 word, int) KITCHEN_INLINE {
      constexpr u32 kHigh = 0x4b000000;
      const u32 floats[] = {pick_bytes<0, 5, 6, 7>(word, kHigh), pick_bytes<1, 5, 6, 7>(word, kHigh),
                            pick_bytes<2, 5, 6, 7>(word, kHigh), pick_bytes<3, 5, 6, 7>(word, kHigh)};
      return four_codes(step, [&](int c) KITCHEN_INLINE { return bit_cast<float>(floats[c]) - middle; });
    });
  }

  KITCHEN_DEVICE Chunk table_at(float step) const {
    const float* const codebook = static_cast<const float*>(matrix_.extra);
    if (!codebook) return evenly_spaced({{0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c}}, step);
    return each_word({}, [&](u32, int word) KITCHEN_INLINE {
      return four_codes(step,
                        [&](int c) KITCHEN_INLINE { return codebook[(4 * word + c) & (levels() - 1)]; });
    });
  }

  const PackedMatrix& matrix_;
};

}  // namespace kitchen::packed
