"""Kitchen's kernels: FP8, INT8 and ConvRot quantizers, and AdaLN."""

from kitchen_core import (
    adaln,
    dequantize_int8_convrot_weight,
    dequantize_int8_convrot_weight_dtype,
    dequantize_int8_simple,
    dequantize_int8_simple_dtype,
    dequantize_per_tensor_fp8,
    quantize_and_rotate_rowwise,
    quantize_int8_activation,
    quantize_int8_convrot_weight,
    quantize_int8_rowwise,
    quantize_int8_tensorwise,
    quantize_per_tensor_fp8,
    rms_adaln,
    rms_gated_residual,
    stochastic_rounding_fp8,
)

__all__ = [
    "adaln",
    "dequantize_int8_convrot_weight",
    "dequantize_int8_convrot_weight_dtype",
    "dequantize_int8_simple",
    "dequantize_int8_simple_dtype",
    "dequantize_per_tensor_fp8",
    "quantize_and_rotate_rowwise",
    "quantize_int8_activation",
    "quantize_int8_convrot_weight",
    "quantize_int8_rowwise",
    "quantize_int8_tensorwise",
    "quantize_per_tensor_fp8",
    "rms_adaln",
    "rms_gated_residual",
    "stochastic_rounding_fp8",
]
