// Copies an operand to twice its width, for a GEMM that has no instruction for it.
//
// A block owns kWidenRows rows of kWidenBytes bytes, and a thread eight bytes of four rows. Neighbouring
// blocks go along the rows, so that together they read whole ones.
#include "fp8_widening.h"
#include "gemm_args.h"
#include "kitchen/packed/fields.h"

namespace kitchen {

// Of each eight the even ones come out first, in both operands.
KITCHEN_DEVICE Chunk widened_nibbles(const Packed<u32, 2>& codes) {
  return packed::each_word({}, [&](u32, int i) KITCHEN_INLINE {
    return packed::sign_extended(codes[i / 2] >> i % 2 * 4 & packed::in_each_byte(15));
  });
}

KITCHEN_KERNEL(widen, kWidenThreads, 1, WidenArgs) {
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
    const Chunk wide = args.format == Narrow::i4     ? widened_nibbles(codes[pass])
                       : args.format == Narrow::e4m3 ? Widened<Dtype::e4m3>::convert(codes[pass])
                                                     : Widened<Dtype::e5m2>::convert(codes[pass]);
    const unsigned row = first + pass * kDown;
    if (row < rows) store(const_cast<u8*>(args.out.row(row)) + 2 * byte, wide);
  }
}

}  // namespace kitchen
