// GGUF's block types. Each run of sixteen values is an unsigned byte times a scale, plus an offset.
//
// A block's scales and codes multiply exactly in fp32, or round once, so one fused multiply-add gives the
// values of the format's own order of operations.
#pragma once

#include "kitchen/floats.h"
#include "kitchen/packed/fields.h"
#include "kitchen/packed/matrix.h"
#include "kitchen/platform/look_up.h"

namespace kitchen::packed {

struct Affine {
  Chunk codes;
  float scale, offset;
};

KITCHEN_DEVICE Affine centred(const Chunk& codes, float scale, float middle) {
  return {codes, scale, -middle * scale};
}

// The block that holds a run. It is aligned only as its size is.
template <int Elements, int Bytes>
class Block {
 public:
  // The run's place in the block.
  const u32 run;

  KITCHEN_DEVICE Block(const u8* row, u32 run_of_row)
      : run(run_of_row % kRuns), start_(row + run_of_row / kRuns * Bytes) {}

  template <class T>
  KITCHEN_DEVICE T at(u32 byte) const {
    return load<T>(start_ + byte);
  }

  KITCHEN_DEVICE float half(u32 byte) const { return f16_to_float(at<u16>(byte)); }

  // Field `index` of those from byte `First` on, which have `Bits` each and are spread over `Span` bytes.
  template <int First, int Bits, int Span>
  KITCHEN_DEVICE u32 field(u32 index) const {
    return at<u8>(place<First, Bits, Span>(index)) >> shift<Bits, Span>(index) & ((1 << Bits) - 1);
  }

  // The run's sixteen.
  template <int First, int Bits, int Span>
  KITCHEN_DEVICE Chunk fields() const {
    constexpr int kAlignment = (First | Bytes | 16) & -(First | Bytes | 16);
    using Piece = Packed<u8, kAlignment>;
    struct {
      Piece pieces[16 / kAlignment];
    } bytes;
#pragma unroll
    for (int i = 0; i < 16 / kAlignment; ++i) {
      bytes.pieces[i] = load<Piece>(start_ + place<First, Bits, Span>(16 * run) + i * kAlignment);
    }
    return each_word(bit_cast<Chunk>(bytes), [&](u32 word, int) KITCHEN_INLINE {
      return word >> shift<Bits, Span>(16 * run) & in_each_byte((1 << Bits) - 1);
    });
  }

 private:
  static constexpr u32 kRuns = Elements / kPackedRun;

  template <int First, int Bits, int Span>
  static KITCHEN_DEVICE u32 place(u32 index) {
    return First + Span * (index / (8 * Span / Bits)) + index % Span;
  }

  template <int Bits, int Span>
  static KITCHEN_DEVICE u32 shift(u32 index) {
    return Bits * (index / Span % (8 / Bits));
  }

  const u8* start_;
};

// Q4_K's and Q5_K's: six bits of scale and six of minimum for each 32 values.
template <class KBlock>
KITCHEN_DEVICE Affine with_six_bit_scales(const KBlock& block, const Chunk& codes) {
  const auto header = block.template at<Chunk>(0);
  const u32 group = block.run / 2, shift = 8 * (group % 4);
  const auto six_bits = [&](u32 word, int nibble) KITCHEN_INLINE {
    const u32 own = word >> shift;
    return float(group < 4 ? own & 63 : (header[3] >> shift >> 4 * nibble & 15) | (own >> 2 & 48));
  };
  return {codes, unpack(Dtype::f16, header[0], 0) * six_bits(header[1], 0),
          -unpack(Dtype::f16, header[0], 1) * six_bits(header[2], 1)};
}

// The IQ4 types' sixteen levels, plus 128.
KITCHEN_DEVICE Affine non_linear(const Chunk& codes, float scale) {
  const Chunk levels = {{0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5}};
  return centred(each_word(codes, [&](u32 word, int) KITCHEN_INLINE { return look_up(levels, word); }), scale,
                 128);
}

template <Packing P>
KITCHEN_DEVICE Affine read_gguf(const u8* row, u32 run) {
  if constexpr (P == Packing::q4_0) {
    const Block<32, 18> block(row, run);
    return centred(block.fields<2, 4, 16>(), block.half(0), 8);
  } else if constexpr (P == Packing::q4_1) {
    const Block<32, 20> block(row, run);
    return {block.fields<4, 4, 16>(), block.half(0), block.half(2)};
  } else if constexpr (P == Packing::q5_0) {
    const Block<32, 22> block(row, run);
    const Chunk high = spread_bits(block.at<u16>(2 + 2 * block.run));
    return centred(with_high_bits(block.fields<6, 4, 16>(), high, 4), block.half(0), 16);
  } else if constexpr (P == Packing::q5_1) {
    const Block<32, 24> block(row, run);
    const Chunk high = spread_bits(block.at<u16>(4 + 2 * block.run));
    return {with_high_bits(block.fields<8, 4, 16>(), high, 4), block.half(0), block.half(2)};
  } else if constexpr (P == Packing::q8_0) {
    const Block<32, 34> block(row, run);
    const auto biased = [](u32 word, int) KITCHEN_INLINE { return word ^ in_each_byte(128); };
    return centred(each_word(block.fields<2, 8, 32>(), biased), block.half(0), 128);
  } else if constexpr (P == Packing::q2_k) {
    const Block<256, 84> block(row, run);
    const u32 both = block.at<u8>(block.run);
    return {block.fields<16, 2, 32>(), block.half(80) * float(both & 15), -block.half(82) * float(both >> 4)};
  } else if constexpr (P == Packing::q3_k) {
    const Block<256, 110> block(row, run);
    const int scale = block.field<96, 4, 8>(block.run) + 16 * block.field<104, 2, 4>(block.run) - 32;
    const Chunk codes = with_high_bits(block.fields<32, 2, 32>(), block.fields<0, 1, 32>(), 2);
    return centred(codes, block.half(108) * float(scale), 4);
  } else if constexpr (P == Packing::q4_k) {
    const Block<256, 144> block(row, run);
    return with_six_bit_scales(block, block.fields<16, 4, 32>());
  } else if constexpr (P == Packing::q5_k) {
    const Block<256, 176> block(row, run);
    return with_six_bit_scales(block,
                               with_high_bits(block.fields<48, 4, 32>(), block.fields<16, 1, 32>(), 4));
  } else if constexpr (P == Packing::q6_k) {
    const Block<256, 210> block(row, run);
    const Chunk codes = with_high_bits(block.fields<0, 4, 64>(), block.fields<128, 2, 32>(), 4);
    return centred(codes, block.half(208) * float(block.at<i8>(192 + block.run)), 32);
  } else if constexpr (P == Packing::iq4_nl) {
    const Block<32, 18> block(row, run);
    return non_linear(block.fields<2, 4, 16>(), block.half(0));
  } else {
    static_assert(P == Packing::iq4_xs);
    const Block<256, 136> block(row, run);
    const int scale = block.field<4, 4, 1>(block.run / 2) + 16 * block.field<2, 2, 1>(block.run / 2) - 32;
    return non_linear(block.fields<8, 4, 16>(), block.half(0) * float(scale));
  }
}

}  // namespace kitchen::packed
