// The rowwise quantizer with a decoder in front, and with codes of four bits behind.
#include "kitchen/packed/decode.h"
#include "low_bit/args.h"
#include "quantizer.h"

namespace kitchen {
namespace {

struct DecodingReader {
  static constexpr bool kGeneral = false;

  static KITCHEN_DEVICE bool leaves_rms(const QuantizeRowsArgs&) { return false; }

  static KITCHEN_DEVICE QuantizerShare read(const RecodeArgs& args, const QuantizerThread& thread,
                                            const Columns& columns, float&) {
    packed::Place places[kStripes];
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe)
      places[stripe] = {thread.row, columns.read[stripe] / kPackedRun};
    packed::Affine runs[kStripes] = {};
    packed::read_floats(args.matrix, places, runs);
    QuantizerShare z;
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe)
      z[stripe] = values_of(args.matrix, runs[stripe], places[stripe].run);
    return z;
  }
};

struct AnyPlainReader : MixedReader<Activation::none> {
  static constexpr bool kGeneral = true;
};

}  // namespace

KITCHEN_KERNEL_UP_TO(recode, kMostRowThreads, 128, RecodeArgs) { quantize<DecodingReader>(args); }

KITCHEN_KERNEL_UP_TO(quantize_int4, kMostRowThreads, 96, QuantizeRowsArgs) {
  quantize<MixedReader<Activation::none>, RowOfNibbles>(args);
}

KITCHEN_KERNEL_UP_TO(quantize_int4_any, kMostRowThreads, 128, QuantizeRowsArgs) {
  quantize<AnyPlainReader, RowOfNibbles>(args);
}

}  // namespace kitchen
