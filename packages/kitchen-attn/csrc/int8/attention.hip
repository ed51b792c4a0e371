// Dense and sparse attention on quantized tiles, for every family.
#include "int8/loop.h"
#include "int8/work.h"

namespace kitchen::attention {
namespace {

template <int D, int Rows, class Base = BlockWork<D, Rows, Rows == kTile, D != 96>>
struct Work : Base {
  const RowScales row_scales;

  KITCHEN_DEVICE explicit Work(const AttendArgs& args)
      : Base(args, Loop<D, Rows>::first_row()), row_scales(Base::row_scales()) {}

  template <class Take>
  KITCHEN_DEVICE void weigh(IntegerSums* sums, const LaneScales (&scales)[1], int tile, Take take) const {
    take(Base::weigh(row_scales, sums, scales, [&](int) KITCHEN_INLINE { return tile; }));
  }
};

template <int D, int Rows>
KITCHEN_DEVICE void attend(const AttendArgs& args) {
  Work<D, Rows> work(args);
  if (!work.exists()) return;
  auto average = Loop<D, Rows>::run(work.queries(), work.rows(), work);
  work.finish(average, work.row_scales, Loop<D, Rows>::first_channel());
}

}  // namespace

#define KITCHEN_DEFINE(D, rows) \
  KITCHEN_KERNEL(attend_##D##x##rows, loop_threads(D, rows), 1, AttendArgs) { attend<D, rows>(args); }
KITCHEN_DEFINE(64, 64)
KITCHEN_DEFINE(96, 64)
KITCHEN_DEFINE(128, 64)
KITCHEN_DEFINE(256, 64)
KITCHEN_DEFINE(64, 128)
KITCHEN_DEFINE(128, 128)

}  // namespace kitchen::attention
