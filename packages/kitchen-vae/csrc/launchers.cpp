#include "conv_launch.h"
#include "kitchen/host/bindings.h"
#include "norm_launch.h"

PYBIND11_MODULE(_launchers, module) {
  using namespace kitchen;
  bind_context(module);
  bind_launcher(module, "convolve", vae::convolve);
  bind_launcher(module, "group_stats", vae::group_stats);
  bind_launcher(module, "normalize", vae::normalize);
  module.def("moment_blocks", vae::moment_blocks);
  module.def("plan_conv", vae::plan_conv);
  module.attr("PORTABLE_TILES") = vae::kPortableTileCount;
  module.attr("TILES") = vae::kTileCount;
  module.attr("MOST_PADDED_TAPS") = vae::kMostPaddedTaps;
}
