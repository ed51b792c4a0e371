"""Kitchen's INT8, FP8 and 16-bit GEMM kernels."""

from kitchen_core import (
    convrot_w4a4_linear,
    fp16_linear,
    gemv_awq_w4a16,
    gguf_linear,
    int8_linear,
    int8_linear_modulated,
    int8_linear_rms_modulated,
    mm_int8,
    quantize_svdquant_w4a4,
    scaled_mm_fp8,
    scaled_mm_mxfp8,
    scaled_mm_nvfp4,
    scaled_mm_svdquant_w4a4,
    scaled_mm_v2,
    w4a8_int8_linear,
)

__all__ = [
    "convrot_w4a4_linear",
    "fp16_linear",
    "gemv_awq_w4a16",
    "gguf_linear",
    "int8_linear",
    "int8_linear_modulated",
    "int8_linear_rms_modulated",
    "mm_int8",
    "quantize_svdquant_w4a4",
    "scaled_mm_fp8",
    "scaled_mm_mxfp8",
    "scaled_mm_nvfp4",
    "scaled_mm_svdquant_w4a4",
    "scaled_mm_v2",
    "w4a8_int8_linear",
]
