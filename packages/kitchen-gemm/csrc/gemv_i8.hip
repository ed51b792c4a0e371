// The INT8 GEMM for one row. Only reading the weight counts, so nothing goes through shared memory.
//
// A wave owns two columns. Its lanes take 16 bytes of K each, with several rounds of loads in flight.
#include "epilogue.h"

namespace kitchen {

KITCHEN_DEVICE void gemv(const GemmArgs& args) {
  constexpr int kRounds = 3, kRoundBytes = 16 * kWaveSize;
  const int first_column = block_x() * kGemvColumns + 2 * wave_index();
  const GemmEpilogue<2> epilogue{args.output};
  const auto row = epilogue.row(0);
  const auto terms = epilogue.fetch_columns(first_column);

  const u8* weights[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) weights[c] = args.right.row(lesser(first_column + c, args.right.rows - 1));

  Packed<i32, 2> sums = {};
#pragma unroll 2
  for (unsigned first = 0; first < args.depth_bytes; first += kRounds * kRoundBytes) {
    const unsigned own = first + 16 * lane_index();
    Chunk left[kRounds], right[kRounds][2];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned byte = lesser(own + round * kRoundBytes, args.depth_bytes - 16);
      left[round] = load<Chunk>(args.left.data + byte);
#pragma unroll
      for (int c = 0; c < 2; ++c) right[round][c] = load<Chunk>(weights[c] + args.right.byte_offset(byte));
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool inside = own + round * kRoundBytes < args.depth_bytes;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i % 2] = dot4(inside ? left[round][i / 2] : 0, right[round][i % 2][i / 2], sums[i % 2]);
    }
  }
#pragma unroll
  for (int c = 0; c < 2; ++c) sums[c] = reduce_lanes(sums[c], Sum{});

  const auto columns = epilogue.widen(first_column, terms);
  if (lane_index() == 0) epilogue.store(row, columns, epilogue.fetch(row, columns), sums);
}

}  // namespace kitchen

KITCHEN_KERNEL(gemv_i8, kitchen::kGemvThreads, 1, kitchen::GemmArgs) { kitchen::gemv(args); }
