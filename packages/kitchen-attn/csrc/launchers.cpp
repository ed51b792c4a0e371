#include "kitchen/host/bindings.h"
#include "rope_launch.h"

PYBIND11_MODULE(_launchers, module) {
  kitchen::bind_context(module);
  kitchen::bind_launcher(module, "rope", kitchen::rope::launch);
}
