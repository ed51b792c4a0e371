// Exact dense attention on packed keys and values, for every family.
//
// Needs: f16 bf16
#include "half/dense_work.h"
#include "half/loop.h"

namespace kitchen::attention::exact {

#define KITCHEN_DEFINE(element, D)                                                     \
  KITCHEN_KERNEL(half_attend_##element##_##D, shape_for(D).threads(), 1, AttendArgs) { \
    using Block = Loop<Element::element, D>;                                           \
    Block::run(DenseWork<D>(args, Block::first_row()));                                \
  }
KITCHEN_DEFINE(f16, 64)
KITCHEN_DEFINE(f16, 128)
KITCHEN_DEFINE(f16, 256)
KITCHEN_DEFINE(f16, 512)
KITCHEN_DEFINE(bf16, 64)
KITCHEN_DEFINE(bf16, 128)
KITCHEN_DEFINE(bf16, 256)
KITCHEN_DEFINE(bf16, 512)

}  // namespace kitchen::attention::exact
