// Rowwise INT8 of Rot(act(x) * (1 + modulation) + shift).
#include "quantizer.h"

namespace kitchen {

// The register limits leave room for more waves; for sm_90a, nvcc 13.0 spills nothing at them.
#define KITCHEN_QUANTIZER(name, registers, ...) \
  KITCHEN_KERNEL_UP_TO(name, kMostRowThreads, registers, QuantizeRowsArgs) { quantize<__VA_ARGS__>(args); }

KITCHEN_QUANTIZER(quantize_plain, 80, MixedReader<Activation::none>)
KITCHEN_QUANTIZER(quantize_gelu_tanh, 80, MixedReader<Activation::gelu_tanh>)
KITCHEN_QUANTIZER(quantize_swiglu, 128, NarrowReader<Activation::swiglu>)
KITCHEN_QUANTIZER(quantize_situ, 128, NarrowReader<Activation::situ>)
KITCHEN_QUANTIZER(quantize_geglu, 128, NarrowReader<Activation::geglu>)
KITCHEN_QUANTIZER(quantize_gelu_tanh_led, 96, NarrowReader<Activation::gelu_tanh, false, true>)
KITCHEN_QUANTIZER(quantize_swiglu_led, 128, NarrowReader<Activation::swiglu, false, true>)
KITCHEN_QUANTIZER(quantize_normed, 96, NormReader)
KITCHEN_QUANTIZER(quantize_modulated, 80, NarrowReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_rms_norm, 80, NarrowReader<Activation::rms_norm>)
KITCHEN_QUANTIZER(quantize_rms_modulated, 96, NarrowReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_mixed_modulated, 96, MixedReader<Activation::none, true>)
KITCHEN_QUANTIZER(quantize_mixed_rms_norm, 96, MixedReader<Activation::rms_norm, true>)
KITCHEN_QUANTIZER(quantize_any, 128, GeneralReader)

}  // namespace kitchen
