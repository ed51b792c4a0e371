#include "conv/launch.h"
#include "int8/launch.h"
#include "kitchen/host/bindings.h"
#include "norm/launch.h"

PYBIND11_MODULE(_launchers, module) {
  using namespace kitchen::vae;
  kitchen::bind_context(module);

#define FIELD(name) KITCHEN_FIELD(ConvCall, name)
  bind_launcher(module, "convolve", convolve, FIELD(x), FIELD(residual), FIELD(out), FIELD(weight),
                FIELD(bias), FIELD(x_shape), FIELD(weight_shape), FIELD(out_shape), FIELD(dtype),
                FIELD(strides), FIELD(padding), FIELD(tile));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(FoldCall, name)
  bind_launcher(module, "fold_filters", fold_filters, FIELD(weight), FIELD(shape), FIELD(dtype),
                FIELD(folded));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(StatsCall, name)
  bind_launcher(module, "group_stats", group_stats, FIELD(x), FIELD(shape), FIELD(dtype), FIELD(moments),
                FIELD(stats), FIELD(groups), FIELD(across_frames), FIELD(epsilon));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(NormCall, name)
  bind_launcher(module, "normalize", normalize, FIELD(x), FIELD(out), FIELD(shape), FIELD(dtype),
                FIELD(weight), FIELD(bias), FIELD(rms), FIELD(epsilon), FIELD(stats), FIELD(groups),
                FIELD(across_frames), FIELD(silu), FIELD(pad), FIELD(border), FIELD(replicate_frames));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(ImageCall, name)
  bind_launcher(module, "quantize_image", quantize_image, FIELD(x), FIELD(dtype), FIELD(height), FIELD(width),
                FIELD(weight), FIELD(bias), FIELD(stats), FIELD(groups), FIELD(silu), FIELD(codes),
                FIELD(scales), FIELD(codes_shape), FIELD(maxima), FIELD(parts));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(FilterCall, name)
  bind_launcher(module, "quantize_filters", quantize_filters, FIELD(weight), FIELD(dtype), FIELD(filters),
                FIELD(channels), FIELD(upsample), FIELD(codes), FIELD(scales));
#undef FIELD

#define FIELD(name) KITCHEN_FIELD(Int8ConvCall, name)
  bind_launcher(module, "convolve_int8", convolve_int8, FIELD(codes), FIELD(scales), FIELD(weight),
                FIELD(weight_scales), FIELD(codes_shape), FIELD(height), FIELD(width), FIELD(filters),
                FIELD(side), FIELD(phase), FIELD(bias), FIELD(residual), FIELD(out), FIELD(dtype),
                FIELD(tile));
#undef FIELD

  module.def("moment_blocks", moment_blocks);
  module.def("plan_conv", plan_conv);
  module.def("plan_int8_conv", plan_int8_conv);
  module.attr("PORTABLE_TILES") = kPortableTileCount;
  module.attr("TILES") = kPortableTileCount + hopper::kTileCount;
  module.attr("INT8_TILES") = kInt8TileCount;
  module.attr("MOST_PADDED_TAPS") = kMostPaddedTaps;
  module.attr("MOST_PATCH_PARTS") = kMostPatchParts;
}
