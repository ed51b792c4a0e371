// A MatrixSource that starts part of the way along its rows, and wraps round at their end.
//
// Where the rows' pitch is a multiple of a large power of two, one step of all of them lies in one slice of
// the cache. Blocks that start apart then use different slices.
#pragma once

#include "gemm_args.h"
#include "kitchen/tile/matrix_source.h"

namespace kitchen {

// Integer sums are the same in any order. The order of a float's depends on its column alone, so that
// neither the tile nor a row's place in the batch changes its bits.
template <TileShape Shape, Element E>
KITCHEN_DEVICE unsigned first_step(const GemmArgs& args, unsigned first_column) {
  static_assert(is_integer(E) || kStaggerColumns % Shape.columns == 0);
  const unsigned place = is_integer(E) ? block_x() : first_column / kStaggerColumns;
  return (place & args.stagger_mask) * (kStaggerBytes / Shape.depth_bytes);
}

template <class Staging, class Format>
class StaggeredSource : public MatrixSource<Staging, Format> {
  using Source = MatrixSource<Staging, Format>;

 public:
  // Unless `first_step` is 0, the depth is whole steps.
  KITCHEN_DEVICE StaggeredSource(const Matrix& matrix, unsigned first_row, unsigned depth_bytes,
                                 unsigned first_step)
      : Source(matrix.around(first_row), first_row, depth_bytes),
        steps_(Source::steps(depth_bytes)),
        next_(first_step + 1) {
    Source::skip(first_step);
  }

  KITCHEN_DEVICE void fetch() {
    Source::skip(next_++ == steps_ ? -steps_ : 0);
    Source::fetch();
  }

 private:
  int steps_, next_;
};

}  // namespace kitchen
