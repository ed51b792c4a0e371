// The rowwise quantizer, for any reader of rows and either width of code.
//
//   z = Rot(what the reader gives)     scale = max |z| / the largest code     codes = round(z / scale)
//
// Where the reader leaves out an RMS norm's factor, that goes into the scale alone, and no code depends on a
// sum.
#pragma once

#include "activated.h"
#include "codes.h"
#include "kitchen/tile/matrix.h"
#include "rotation.h"

namespace kitchen {

constexpr int kRun = kQuantizerRun;
using Thread = QuantizerThread;

struct RowOfCodes {
  static constexpr float kLargest = 127.0f;

  u8* start;
  u32 panel_bytes;

  KITCHEN_DEVICE RowOfCodes(const QuantizeRowsArgs& args, u32 row) {
    const u8* const codes = reinterpret_cast<const u8*>(args.codes);
    const Matrix tiles = Matrix::tiled(codes, args.grid.rows, args.grid.width).around(row);
    start = const_cast<u8*>(args.tiled ? tiles.row(row) : codes + u64(row) * args.grid.width);
    panel_bytes = args.tiled ? tiles.panel_bytes : 64;
  }

  static KITCHEN_DEVICE float scale(float largest) { return scale_for(largest); }

  KITCHEN_DEVICE void write(u32 column, const Chunk& codes) const {
    store(start + (column / 64 * panel_bytes + column % 64), codes);
  }
};

struct RowOfNibbles {
  static constexpr float kLargest = 7.0f;

  u8* start;

  KITCHEN_DEVICE RowOfNibbles(const QuantizeRowsArgs& args, u32 row)
      : start(reinterpret_cast<u8*>(args.codes) + u64(row) * (args.grid.width / 2)) {}

  static KITCHEN_DEVICE float scale(float largest) { return nibble_scale(largest, kLargest); }

  KITCHEN_DEVICE void write(u32 column, const Chunk& codes) const {
    store(start + column / 2, pack_nibbles(codes));
  }
};

KITCHEN_DEVICE float largest_of(const QuantizerShare& z, float largest) {
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    float of_run = 0.0f;
#pragma unroll
    for (float value : z[stripe].values) of_run = max_magnitude(of_run, value);
    largest = max_magnitude(largest, of_run);
  }
  return largest;
}

// For a row that is not finite.
template <class Row>
KITCHEN_DEVICE void write_zeros(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns) {
#pragma unroll 1
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    if (thread.owns(columns[stripe])) Row(args, thread.row).write(columns[stripe], {});
  }
}

template <class Row>
KITCHEN_DEVICE void write_codes(const QuantizeRowsArgs& args, const Thread& thread, const Columns& columns,
                                const QuantizerShare& z, float inverse, bool stochastic) {
  const Row row(args, thread.row);
  const Noise noise(args.seed, thread.row);
#pragma unroll
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    const u32 column = rotated_column(columns.first, args.group_size) ^ stripe * kStripe;
    Packed<Packed<float, 4>, 4> steps;
#pragma unroll
    for (int i = 0; i < kRun; ++i) steps[i / 4][i % 4] = z[stripe][i] * inverse;
    if (stochastic) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        steps[i / 4][i % 4] = clamp_code(floor(steps[i / 4][i % 4] + noise(column + i)), Row::kLargest);
      }
    }
    Chunk codes;
#pragma unroll
    for (int word = 0; word < 4; ++word) codes[word] = pack_i8(steps[word]);
    if (thread.owns(column)) row.write(column, codes);
  }
}

template <class Reader, class Row = RowOfCodes, class Args>
KITCHEN_DEVICE void quantize(const Args& args) {
  static KITCHEN_SHARED Thread::Partials maxima, sums;
  const bool normalizes = Reader::leaves_rms(args);
  const Thread early(args.grid);
  float largest = 0.0f, squares = 0.0f, inverse = 0.0f;

  early.there_and_back<Reader::kGeneral>([&](u32 step, bool gathering, bool turning,
                                             bool storing) KITCHEN_INLINE {
    QuantizerShare z = Reader::read(args, early, early.columns(step, args.group_size), squares);
    if (normalizes && turning) early.post(sums, squares, Sum{});
    rotate(z, args.group_size);
    if (gathering) largest = largest_of(z, largest);

    const Thread thread = early.again();
    if (turning) {
      thread.post(maxima, largest, MaxMagnitude{});
      block_barrier();
      float scale = Row::scale(thread.gather(maxima, MaxMagnitude{}));
      inverse = 1.0f / scale;
      if (normalizes) {
        scale = finite_or_nan(scale *
                              inverse_root_mean(thread.gather(sums, Sum{}), args.grid.true_width, args.eps));
      }
      if (thread.leads_row()) args.scales[thread.row] = scale;
    }
    if (!storing) return;
    const Columns columns = thread.columns(step);
    if (inverse == inverse) {
      write_codes<Row>(args, thread, columns, z, inverse, Reader::kGeneral && args.seed);
    } else {
      write_zeros<Row>(args, thread, columns);
    }
  });
}

}  // namespace kitchen
