"""A model's convolutions on Kitchen's kernels.

Weights stay as diffusers stores them, and are repacked at each call: offloading to disk and safetensors
refuse a channels-last weight, and a packed copy would double the memory and miss a merged adapter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import worth_calling

NOTE = "convolution"
CHANNELS_LAST = torch.channels_last_3d
_HALVES = (torch.float16, torch.bfloat16)


def conv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    """The kernel is 16-bit, so an fp32 model keeps PyTorch's convolution unless autocast is on."""
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, residual = x.to(dtype), weight.to(dtype), None if residual is None else residual.to(dtype)
    if x.dtype in _HALVES and worth_calling("fp16_conv3d", x.device):
        weight = weight.contiguous(memory_format=CHANNELS_LAST)
        return ck.fp16_conv3d(x, weight, bias, residual, stride, padding=padding)
    (front, _), height, width = padding
    x = functional.pad(x, (0, 0, 0, 0, front, 0)) if front else x
    out = functional.conv3d(x, weight, bias, stride, (0, height, width))
    return out if residual is None else out + residual
