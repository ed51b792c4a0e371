#include "kitchen/host/bindings.h"

PYBIND11_MODULE(_launchers, module) { kitchen::bind_context(module); }
