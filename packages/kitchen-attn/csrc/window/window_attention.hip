// Exact attention in windows, on packed keys and values, for every family.
//
// Needs: f16 bf16
#include "half/loop.h"
#include "window/work.h"

namespace kitchen::attention::exact {

#define KITCHEN_DEFINE(element, D)                                                       \
  KITCHEN_KERNEL(window_attend_##element##_##D, shape_for(D).threads(), 1, WindowArgs) { \
    using Block = Loop<Element::element, D>;                                             \
    Block::run(WindowWork<D>(args, Block::first_row()));                                 \
  }
KITCHEN_DEFINE(f16, 64)
KITCHEN_DEFINE(f16, 128)
KITCHEN_DEFINE(bf16, 64)
KITCHEN_DEFINE(bf16, 128)

}  // namespace kitchen::attention::exact
