// The product of a few rows and a packed weight, which is read once and never written out.
//
// A wave owns two columns, and each of its lanes a run of K in every round.
#include "epilogue.h"
#include "kitchen/packed/integers.h"

namespace kitchen {
namespace {

constexpr int kColumns = 2;

template <class Total>
using Totals = Packed<Total, kColumns>[kPackedGemvRows];

// add(totals, places, inside) takes one run of every row. Beyond the end of K, it is given the last again.
template <class Total, class Add>
KITCHEN_DEVICE void multiply(const PackedGemvArgs& args, Add add) {
  const PackedMatrix& weight = args.weight;
  const u32 first_column = block_x() * kGemvColumns + kColumns * wave_index();
  Totals<Total> totals = {};
#pragma unroll 1
  for (u32 first = 0; first < weight.runs; first += kWaveSize) {
    const u32 run = lesser(first + lane_index(), weight.runs - 1);
    // Otherwise the addresses of every format would be worked out before the loop, and wait in registers.
    const u32 column = uniform(bit_cast<u32>(settled(bit_cast<float>(first_column))));
    const packed::Place places[] = {{lesser(column, weight.rows - 1), run},
                                    {lesser(column + 1, weight.rows - 1), run}};
    add(totals, places, first + lane_index() < weight.runs);
  }
  // Lane r finishes row r.
  Packed<Total, kColumns> own = {};
#pragma unroll
  for (int r = 0; r < kPackedGemvRows; ++r) {
    if (r >= args.output.rows) continue;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const Total total = reduce_lanes(totals[r][c], Sum{});
      own[c] = lane_index() == r ? total : own[c];
    }
  }
  const GemmEpilogue<kColumns> epilogue{args.output};
  const auto row = epilogue.row(lane_index());
  const auto columns = epilogue.columns(first_column);
  epilogue.store(row, columns, epilogue.fetch(row, columns), own);
}

}  // namespace

KITCHEN_KERNEL(gemv_floats, kGemvThreads, 4, PackedGemvArgs) {
  multiply<float>(args, [&](auto& totals, const auto& places, bool inside) KITCHEN_INLINE {
    packed::Affine runs[kColumns] = {};
    packed::read_floats(args.weight, places, runs);
    const u32 run = places[0].run;
    const packed::Values weights[] = {values_of(args.weight, runs[0], run),
                                      values_of(args.weight, runs[1], run)};
#pragma unroll
    for (int r = 0; r < kPackedGemvRows; ++r) {
      if (r >= args.output.rows) continue;
      const auto x = load_floats<kPackedRun>(args.left_dtype, args.left.row(r), run * kPackedRun);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float total = totals[r][c];
#pragma unroll
        for (int i = 0; i < kPackedRun; ++i) total = fma(x[i], weights[c][i], total);
        totals[r][c] = inside ? total : totals[r][c];
      }
    }
  });
}

KITCHEN_KERNEL(gemv_integers, kGemvThreads, 6, PackedGemvArgs) {
  const Matrix left = args.left.around(0);
  const packed::IntegerReader reader(args.weight, kGemvThreads);
  multiply<i32>(args, [&](auto& totals, const auto& places, bool inside) KITCHEN_INLINE {
    Chunk weights[kColumns] = {};
    reader.read(places, weights);
    const u32 column = places[0].run * kPackedRun;
#pragma unroll
    for (int r = 0; r < kPackedGemvRows; ++r) {
      if (r >= args.output.rows) continue;
      const Chunk x =
          args.left_is_nibbles
              ? packed::each_word(packed::spread_nibbles(left.row(r) + column / 2),
                                  [](u32 word, int) KITCHEN_INLINE { return packed::sign_extended(word); })
              : load<Chunk>(left.row(r) + left.byte_offset(column));
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i) {
        totals[r][i / 4] = dot4(inside ? x[i % 4] : 0, weights[i / 4][i % 4], totals[r][i / 4]);
      }
    }
  });
}

}  // namespace kitchen
