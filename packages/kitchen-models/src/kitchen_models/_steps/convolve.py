"""A convolution on Kitchen's kernels, for any library's layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import worth_calling

HALVES = (torch.float16, torch.bfloat16)
_MOST_PADDED_TAPS = 10
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def obstacle(conv: Any) -> str | None:
    """Why no kernel can take a convolution."""
    if not isinstance(conv, (nn.Conv2d, nn.Conv3d)):
        return f"no kernel for a {type(conv).__name__}"
    if conv.groups != 1 or set(conv.dilation) != {1}:
        return "no kernel for groups or dilation"
    if any(conv._reversed_padding_repeated_twice) and max(conv.kernel_size) > _MOST_PADDED_TAPS:
        return f"no kernel for padding with more than {_MOST_PADDED_TAPS} taps"
    return None


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: tuple[tuple[int, int], ...],
    residual: Tensor | None = None,
    **terms: Any,
) -> Tensor:
    """With zeros (before, after) on each axis. fp32 outside autocast stays PyTorch's."""
    dtype = kernel_dtype(x, weight)
    if dtype is None:
        uneven = [n - min(pair) for pair in padding[::-1] for n in pair]
        x = functional.pad(x, uneven) if any(uneven) else x
        pytorchs: Any = functional.conv2d if weight.ndim == 4 else functional.conv3d
        out = pytorchs(x, weight, bias, stride, [min(pair) for pair in padding])
        return out if residual is None else out + residual
    kernel: Any = ck.fp16_conv2d if weight.ndim == 4 else ck.fp16_conv3d
    residual = None if residual is None else residual.to(dtype)
    if not terms.get("upsample"):
        # The op would make this copy itself, but could then not be replayed.
        weight = weight.contiguous(memory_format=_CHANNELS_LAST[weight.ndim])
    return kernel(x.to(dtype), weight.to(dtype), bias, residual, stride, padding=padding, **terms)


def kernel_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """None if the call is PyTorch's."""
    if x.is_meta or x.ndim != weight.ndim:
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    else:
        dtype = x.dtype if x.dtype == weight.dtype else torch.float32
    return dtype if dtype in HALVES and worth_calling("fp16_conv3d", x.device) else None


def is_usual_3x3(conv: Any) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode)
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros")


def in_steps(
    conv: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    upsample: bool = False,
    pad_after: bool = False,
    item_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """What each term means."""
    if upsample:
        x = functional.interpolate(x, scale_factor=2.0)
    if pad_after:
        x = functional.pad(x, (0, 1, 0, 1))
    out = conv(x)
    if item_bias is not None:
        out = out + item_bias[:, :, None, None]
    return out if residual is None else out + residual


def per_axis(value: Any, weight: Tensor) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * ((weight.ndim - 2) // len(values))


def padding_of(padding: Any, weight: Tensor) -> tuple[tuple[int, int], ...]:
    if padding == "same":
        return tuple(((taps - 1) // 2, taps // 2) for taps in weight.shape[2:])
    return tuple((n, n) for n in per_axis(0 if padding == "valid" else padding, weight))
