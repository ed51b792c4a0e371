// Writes a packed weight out, as floats or as INT8 codes.
#include "codes.h"
#include "flat.h"
#include "kitchen/packed/decode.h"
#include "low_bit/args.h"
#include "rotation.h"

namespace kitchen {
namespace {

KITCHEN_DEVICE packed::Place place_of(const ExpandArgs& args, const FlatRun& share) {
  u32 row = u32(u64(share.first) / kFlatRun);
  const u32 run = args.row_runs.take(row);
  return {row, run};
}

}  // namespace

KITCHEN_KERNEL(expand_floats, kFlatThreads, 6, ExpandArgs) {
  const i64 wave = first_thread_of_wave(args.grid);
  if (wave >= args.grid.runs) return;
  const FlatRun share(wave, args.grid.runs);
  const packed::Place places[] = {place_of(args, share)};
  packed::Affine runs[1] = {};
  packed::read_floats(args.matrix, places, runs);
  share.write(args.dtype, args.out,
              bit_cast<FlatRun::Floats>(values_of(args.matrix, runs[0], places[0].run)));
}

KITCHEN_KERNEL(expand_integers, kFlatThreads, 6, ExpandArgs) {
  const i64 wave = first_thread_of_wave(args.grid);
  if (wave >= args.grid.runs) return;
  const FlatRun share(wave, args.grid.runs);
  const packed::Place places[] = {place_of(args, share)};
  Chunk runs[1] = {};
  packed::read_integers(args.matrix, places, runs);
  if (!args.row_scales) return share.write_bytes(args.out, runs[0]);

  const float scale = args.row_scales[places[0].row];
  packed::Values values;
#pragma unroll
  for (int i = 0; i < kFlatRun; ++i) values[i] = unpack_code(runs[0][i / 4], i % 4);
  rotate_across_lanes(values, args.group_size);
#pragma unroll
  for (float& value : values.values) value *= scale;
  share.write(args.dtype, args.out, bit_cast<FlatRun::Floats>(values), (args.group_size - 1) / kFlatRun);
}

}  // namespace kitchen
