// Copies an FP8 operand to fp16, for the 16-bit GEMM.
//
// A block owns kWidenRows rows of kWidenBytes codes, and a thread eight codes of four rows. Neighbouring
// blocks go along the rows, so that together they read whole ones.
#include "fp8_widening.h"
#include "gemm_args.h"

namespace kitchen {

KITCHEN_KERNEL(widen_fp8, kWidenThreads, 1, WidenArgs) {
  using Stored = Packed<u32, 2>;
  constexpr unsigned kAcross = kWidenBytes / sizeof(Stored), kDown = kWidenThreads / kAcross;
  constexpr int kPasses = kWidenRows / kDown;
  const unsigned byte =
      block_x() % args.blocks_across * kWidenBytes + thread_index() % kAcross * sizeof(Stored);
  const unsigned block_row = block_x() / args.blocks_across * kWidenRows;
  const unsigned first = block_row + thread_index() / kAcross, rows = args.codes.rows;
  if (byte >= args.depth_bytes) return;

  Stored codes[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    codes[pass] = load<Stored>(args.codes.row(lesser(first + pass * kDown, rows - 1)) + byte);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const Chunk halves = args.format == Dtype::e4m3 ? Widened<Dtype::e4m3>::convert(codes[pass])
                                                    : Widened<Dtype::e5m2>::convert(codes[pass]);
    const unsigned row = first + pass * kDown;
    if (row < rows) store(const_cast<u8*>(args.out.row(row)) + 2 * byte, halves);
  }
}

}  // namespace kitchen
