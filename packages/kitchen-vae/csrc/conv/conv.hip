// 3-D convolution as an implicit product on the tile core. A block owns one tile.
// Needs: f16 bf16
#include "conv/epilogue.h"
#include "conv/gather.h"
#include "kitchen/tile/matrix_source.h"
#include "kitchen/tile/product.h"

namespace kitchen::vae {
namespace {

struct Epilogue : ConvEpilogue<Mma::kLaneColumns> {
  const ConvArgs& args;

  KITCHEN_DEVICE auto row(int m) const {
    const Pixel pixel(args, m);
    return this->pixel(m < args.pixels, pixel.item, pixel.at[0], pixel.at[1], pixel.at[2]);
  }
};

template <int Tile, Element E>
KITCHEN_DEVICE void convolve(const ConvArgs& args) {
  constexpr TileShape kShape = kConvTiles[Tile];
  using Product = TileProduct<kShape, E>;
  const TileIndex tile = banded_tile(block_x(), args.tile_rows, ceil_div(args.weight.rows, kShape.columns));
  const int first_row = args.first_row + tile.row * kShape.rows, first_column = tile.column * kShape.columns;

  GatherSource<typename Product::LeftStaging> left(args, first_row);
  MatrixSource<typename Product::RightStaging> right(args.weight, first_column, args.depth_bytes);
  Product product;
  product.template accumulate < Mma::kHasMatrixUnit&& Tile<2>(left, right, right.steps(args.depth_bytes));
  constexpr Dtype kDtype = E == Element::f16 ? Dtype::f16 : Dtype::bf16;
  product.finish(Epilogue{{args.output, kDtype, args.output.filters % 8 == 0}, args}, first_row,
                 first_column);
}

}  // namespace

#define KITCHEN_CONV_KERNELS(tile)                                            \
  KITCHEN_KERNEL(conv_f16_##tile, kConvTiles[tile].threads(), 1, ConvArgs) {  \
    convolve<tile, Element::f16>(args);                                       \
  }                                                                           \
  KITCHEN_KERNEL(conv_bf16_##tile, kConvTiles[tile].threads(), 1, ConvArgs) { \
    convolve<tile, Element::bf16>(args);                                      \
  }

KITCHEN_CONV_KERNELS(0)
KITCHEN_CONV_KERNELS(1)
KITCHEN_CONV_KERNELS(2)
KITCHEN_CONV_KERNELS(3)

}  // namespace kitchen::vae
