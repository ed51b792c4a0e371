"""Kitchen's INT8, FP8 and 16-bit GEMM kernels."""

from kitchen_core import (
    fp16_linear,
    int8_linear,
    int8_linear_modulated,
    int8_linear_rms_modulated,
    mm_int8,
    scaled_mm_fp8,
    scaled_mm_v2,
)

__all__ = [
    "fp16_linear",
    "int8_linear",
    "int8_linear_modulated",
    "int8_linear_rms_modulated",
    "mm_int8",
    "scaled_mm_fp8",
    "scaled_mm_v2",
]
