// Writes a packed weight out, as floats or as INT8 codes.
#include "codes.h"
#include "flat.h"
#include "kitchen/packed/integers.h"
#include "low_bit/args.h"
#include "rotation.h"

namespace kitchen {
namespace {

// Calls read(places), and then write(i, place, share) for each of the wave's stretches of runs that exists.
template <int Count, class Read, class Write>
KITCHEN_DEVICE void expand(const ExpandArgs& args, Read read, Write write) {
  const u32 wave = (block_x() * kFlatThreads + wave_index() * kWaveSize) * Count;
  packed::Place places[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    places[i].row = lesser(wave + i * kWaveSize + lane_index(), args.runs - 1);
    places[i].run = args.row_runs.take(places[i].row);
  }
  read(places);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (wave + i * kWaveSize >= args.runs) break;
    write(i, places[i], FlatRun(wave + i * kWaveSize, args.runs));
    wave_barrier();
  }
}

}  // namespace

KITCHEN_KERNEL(expand_floats, kFlatThreads, 5, ExpandArgs) {
  packed::Affine runs[kFloatRuns] = {};
  expand<kFloatRuns>(
      args, [&](const auto& places) KITCHEN_INLINE { packed::read_floats(args.matrix, places, runs); },
      [&](int i, packed::Place place, const FlatRun& share) KITCHEN_INLINE {
        share.write(args.dtype, args.out,
                    bit_cast<FlatRun::Floats>(values_of(args.matrix, runs[i], place.run)));
      });
}

KITCHEN_KERNEL(expand_integers, kFlatThreads, 4, ExpandArgs) {
  const packed::IntegerReader reader(args.matrix, kFlatThreads);
  Chunk runs[kIntegerRuns] = {};
  expand<kIntegerRuns>(
      args, [&](const auto& places) KITCHEN_INLINE { reader.read(places, runs); },
      [&](int i, packed::Place place, const FlatRun& share) KITCHEN_INLINE {
        if (!args.row_scales) return share.write_bytes(args.out, runs[i]);
        const float scale = args.row_scales[place.row];
        packed::Values values;
#pragma unroll
        for (int c = 0; c < kFlatRun; ++c) values[c] = unpack_code(runs[i][c / 4], c % 4);
        rotate_across_lanes(values, args.group_size);
#pragma unroll
        for (float& value : values.values) value *= scale;
        share.write(args.dtype, args.out, bit_cast<FlatRun::Floats>(values),
                    (args.group_size - 1) / kFlatRun);
      });
}

}  // namespace kitchen
