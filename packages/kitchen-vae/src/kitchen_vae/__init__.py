"""Kitchen's kernels: conv3d, GroupNorm and channel RMS norm."""

from kitchen_core import fp16_conv3d, group_norm_silu_pad3d, group_norm_stats3d, rms_norm_silu_pad3d

__all__ = [
    "fp16_conv3d",
    "group_norm_silu_pad3d",
    "group_norm_stats3d",
    "rms_norm_silu_pad3d",
]
