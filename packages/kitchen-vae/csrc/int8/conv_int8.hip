// The INT8 convolution as an implicit product on the tile core. A block owns one tile.
// Needs: i8
#include "int8/epilogue.h"
#include "kitchen/tile/matrix_source.h"
#include "kitchen/tile/product.h"

namespace kitchen::vae {
namespace {

struct PatchPixel {
  u32 patch;
  int x, y;

  // A row past the end repeats the last.
  KITCHEN_DEVICE PatchPixel(const Int8ConvArgs& args, int row)
      : patch(lesser(row, args.rows - 1)),
        x(args.patch_width.take(patch)),
        y(args.patch_height.take(patch)) {}
};

// A patch holds its own padding, so all lanes take the same steps, and only a scalar base moves.
template <class Staging>
class PatchSource {
  static constexpr u32 kStepBytes = 16 * Staging::kChunksPerRow;

 public:
  KITCHEN_DEVICE PatchSource(const Int8ConvArgs& args, int first_row) : args_(args) {
    const u32 first = PatchPixel(args, first_row).patch;
    row_ = args.codes + i64(first) * args.patch_bytes;
#pragma unroll
    for (int pass = 0; pass < Staging::kPasses; ++pass) {
      const PatchPixel pixel(args, first_row + Staging::row(pass));
      offsets_[pass] = (pixel.patch - first) * args.patch_bytes + pixel.y * args.row_bytes +
                       pixel.x * args.pixel_bytes + 16 * Staging::chunk();
    }
  }

  KITCHEN_DEVICE void fetch_first() {
#pragma unroll
    for (int pass = 0; pass < Staging::kPasses; ++pass) {
      offsets_[pass] = opaque(offsets_[pass]);
      stored_[pass] = load<Chunk>(row_ + byte_ + offsets_[pass]);
    }
  }

  KITCHEN_DEVICE void fetch() {
    byte_ += kStepBytes;
    if (byte_ == args_.window_bytes) byte_ = 0, row_ += args_.row_bytes;
    fetch_first();
  }

  KITCHEN_DEVICE Chunk chunk(int pass) const { return stored_[pass]; }

 private:
  const Int8ConvArgs& args_;
  const u8* row_;
  u32 byte_ = 0;
  u32 offsets_[Staging::kPasses];
  Chunk stored_[Staging::kPasses];
};

struct Epilogue : Int8Epilogue<Mma::kLaneColumns> {
  const Int8ConvArgs& args;

  KITCHEN_DEVICE Row row(int m) const {
    const PatchPixel at(args, m);
    return pixel(m < args.rows, at.patch, 0, at.y, at.x);
  }
};

template <int Tile>
KITCHEN_DEVICE void convolve(const Int8ConvArgs& args) {
  constexpr TileShape kShape = kInt8Tiles[Tile];
  using Product = TileProduct<kShape, Element::i8>;
  const TileIndex tile = banded_tile(block_x(), args.tile_rows, ceil_div(args.weight.rows, kShape.columns));
  const int first_row = args.first_row + tile.row * kShape.rows, first_column = tile.column * kShape.columns;

  PatchSource<typename Product::LeftStaging> left(args, first_row);
  MatrixSource<typename Product::RightStaging> right(args.weight, first_column, args.depth_bytes);
  Product product;
  product.accumulate(left, right, right.steps(args.depth_bytes));
  product.finish(Epilogue{{{args.output, args.dtype, args.output.filters % 8 == 0}, args.scaling}, args},
                 first_row, first_column);
}

}  // namespace

KITCHEN_KERNEL(conv_int8_0, kInt8Tiles[0].threads(), 1, Int8ConvArgs) { convolve<0>(args); }
KITCHEN_KERNEL(conv_int8_1, kInt8Tiles[1].threads(), 1, Int8ConvArgs) { convolve<1>(args); }

}  // namespace kitchen::vae
