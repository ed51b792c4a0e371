#include "decode/launch.h"
#include "half/launch.h"
#include "hopper/exact_launch.h"
#include "kitchen/host/bindings.h"
#include "rope/launch.h"
#include "sol/launch.h"
#include "window/launch.h"

PYBIND11_MODULE(_launchers, module) {
  kitchen::bind_context(module);
  kitchen::attention::exact::bind(module);
  kitchen::attention::exact::bind_windows(module);
  kitchen::bind_launcher(module, "attend_exactly_on_hopper", kitchen::attention::exact::attend_on_hopper);
  kitchen::attention::decode::bind(module);
  kitchen::bind_launcher(module, "prepare", kitchen::attention::prepare);
  kitchen::bind_launcher(module, "attend_densely", kitchen::attention::attend_densely);
  kitchen::bind_launcher(module, "attend_sparsely", kitchen::attention::attend_sparsely);
  kitchen::bind_launcher(module, "attend_listed", kitchen::attention::attend_listed);
  module.def("blocks_per_launch", [](kitchen::Family family, int multiprocessors, int dim, int tiles) {
    return kitchen::attention::items_per_launch({family, multiprocessors}, dim, tiles);
  });
  kitchen::bind_launcher(module, "rope", kitchen::rope::launch);
  kitchen::bind_launcher(module, "rope_tokens", kitchen::rope::launch_tokens);
}
