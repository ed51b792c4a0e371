"""The norms of ComfyUI's VAEs and UNets, each with the SiLU that follows it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

import kitchen_core as ck
from kitchen_models.comfyui import _layers

Norm = Callable[[Any, Tensor, bool], Tensor]
# `functional.normalize` bounds a pixel's length from below by this.
_LEAST_LENGTH = 1e-12
_WITH_SILU = "_kitchen_with_silu"


def group_norm(norm: Any, x: Tensor, silu: bool, across_frames: bool = True) -> Tensor:
    with _layers.weights(norm, x) as (weight, bias):
        if x.ndim == 4:
            return ck.group_norm_silu2d(x, weight, bias, norm.num_groups, norm.eps, silu)
        return ck.group_norm_silu_pad3d(
            x, weight, bias, norm.num_groups, norm.eps, silu=silu, across_frames=across_frames
        )


def _frame_norm(norm: Any, x: Tensor, silu: bool) -> Tensor:
    return group_norm(norm, x, silu, across_frames=False)


def _rms_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool, out: Tensor | None = None
) -> Tensor:
    weight, bias = (None if t is None else t.flatten().to(x.device) for t in (weight, bias))
    out = ck.rms_norm_silu_pad3d(x if x.ndim == 5 else x[:, :, None], weight, bias, eps, silu=silu, out=out)
    return out if x.ndim == 5 else out[:, :, 0]


def unit_length(norm: Any, x: Tensor, silu: bool, out: Tensor | None = None) -> Tensor:
    return _rms_norm(x, norm.gamma, getattr(norm, "bias", None), _LEAST_LENGTH**2 / x.shape[1], silu, out)


def _pixel_norm(norm: Any, x: Tensor, silu: bool) -> Tensor:
    return _rms_norm(x, None, None, norm.eps, silu)


def _kernel_of(norm: Any) -> Norm | None:
    kind = type(norm).__name__
    if isinstance(norm, nn.GroupNorm) and norm.affine:
        if kind == "TemporalIsolatedGroupNorm":
            return _frame_norm
        return group_norm if type(norm).__module__ == "comfy.ops" else None
    if kind == "RMS_norm" and getattr(norm, "channel_first", True):
        return unit_length
    return _pixel_norm if kind == "PixelNorm" and norm.dim == 1 else None


def _forward(norm: Any, kernel: Norm, silu: bool, input: Tensor) -> Tensor:
    fits = input.ndim in (4, 5) and not _layers.is_trained(norm)
    if fits and not _layers.obstacle("group_norm_silu_pad3d", input):
        return kernel(norm, input, silu)
    out = _layers.stock_forward(norm, input)
    return functional.silu(out) if silu else out


def takes_silu(norm: nn.Module, activation: nn.Module) -> bool:
    """Whether `group_norm` may stand in for calling the two."""
    is_plain = _kernel_of(norm) is group_norm and not _layers.is_overridden(norm)
    return is_plain and type(activation) is nn.SiLU and not _layers.is_overridden(activation)


def has_silu(norm: nn.Module) -> bool:
    """Whether `put_on_kernels` gave it the activation that followed it."""
    return _WITH_SILU in vars(norm)


def put_on_kernels(model: nn.Module) -> None:
    """For a model known to work on channels-last tensors."""
    for norm in model.modules():
        if kernel := _kernel_of(norm):
            _layers.give_forward(norm, _forward, kernel, False)
    for steps in (module for module in model.modules() if type(module) is nn.Sequential):
        for index, (norm, activation) in enumerate(zip(steps, list(steps)[1:], strict=False)):
            if (kernel := _kernel_of(norm)) and type(activation) is nn.SiLU:
                _layers.give_forward(norm, _forward, kernel, True)
                steps[index + 1], vars(norm)[_WITH_SILU] = nn.Identity(), True
