// Exact attention in windows, on packed keys and values, for every family.
//
// Needs: f16 bf16
#include "half/loop.h"
#include "window/wave_loop.h"
#include "window/work.h"

namespace kitchen::attention::exact {

template <Element E, int D>
KITCHEN_DEVICE void attend(const WindowArgs& args) {
  // Through a shuffle, NVIDIA's compiler knows that all lanes have the same.
  const int wave_row = uniform(shuffle(Loop<E, D>::first_row(), 0));
  if constexpr (kWavesApart) {
    attend_apart<E, D>(WindowWork<D>(args, wave_row), wave_row);
  } else {
    Loop<E, D>::run(WindowWork<D>(args, wave_row));
  }
}

#define KITCHEN_DEFINE(element, D)                                                       \
  KITCHEN_KERNEL(window_attend_##element##_##D, shape_for(D).threads(), 1, WindowArgs) { \
    attend<Element::element, D>(args);                                                   \
  }
KITCHEN_DEFINE(f16, 64)
KITCHEN_DEFINE(f16, 128)
KITCHEN_DEFINE(bf16, 64)
KITCHEN_DEFINE(bf16, 128)

}  // namespace kitchen::attention::exact
