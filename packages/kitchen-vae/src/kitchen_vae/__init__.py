"""Kitchen's kernels: 16-bit and INT8 convolution, GroupNorm and channel RMS norm."""

from kitchen_core import (
    fp16_conv2d,
    fp16_conv3d,
    group_norm_silu2d,
    group_norm_silu_int8,
    group_norm_silu_pad3d,
    group_norm_stats3d,
    int8_conv2d,
    quantize_int8_conv_weight,
    rms_norm_silu_pad3d,
)

__all__ = [
    "fp16_conv2d",
    "fp16_conv3d",
    "group_norm_silu2d",
    "group_norm_silu_int8",
    "group_norm_silu_pad3d",
    "group_norm_stats3d",
    "int8_conv2d",
    "quantize_int8_conv_weight",
    "rms_norm_silu_pad3d",
]
