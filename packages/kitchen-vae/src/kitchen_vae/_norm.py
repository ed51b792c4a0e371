"""Runs the norm kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.vae.norm3d import stats_shape
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel
from kitchen_vae._tensors import RUN, aligned, strided, typed, volume, with_out

# One block takes the RMS of a pixel, with a thread for each run of channels.
_THREADS = 256


def stats(gpu: Gpu, out: Tensor, x: Tensor, num_groups: int, eps: float) -> None:
    if x.numel() == 0:
        out.fill_(torch.nan)
        return
    shape = x.shape
    moments = out.new_empty(out.shape[0] * gpu.launchers.moment_blocks(shape) * shape[1] * 2)
    gpu.launch("group_stats", strided(x), shape, DTYPE_CODES[x.dtype], moments, out, num_groups, eps)


def _normalize(
    gpu: Gpu, out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> None:
    if x.numel() == 0:
        out.zero_()
        return
    source = strided(x), x.shape, DTYPE_CODES[x.dtype]
    gpu.launch("normalize", *source, (out, out.stride()), typed(weight), typed(bias), *rest)


def group_norm(
    gpu: Gpu,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    given: Tensor | None,
    eps: float,
    *rest: Any,
) -> None:
    if given is not None:
        given = aligned(given)
    elif weight is not None:
        x = volume(x)
        given = x.new_empty(stats_shape(x, num_groups), dtype=torch.float32)
        stats(gpu, given, x, num_groups, eps)
    _normalize(gpu, out, x, weight, bias, given, num_groups, eps, *rest)


def rms_norm(
    gpu: Gpu, out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> None:
    _normalize(gpu, out, x, weight, bias, None, 0, *rest)


def _too_large(x: Tensor, pad: Sequence[int] = (0, 0, 0, 0)) -> str | None:
    if (x.shape[4] + pad[0] + pad[1]) * (x.shape[3] + pad[2] + pad[3]) >= 1 << 30:
        return "a frame has 2^30 pixels or more"
    return None


def stats_declines(_gpu: Gpu, x: Tensor, *_: Any) -> str | None:
    return _too_large(x)


def group_norm_declines(_gpu: Gpu, x: Tensor, *args: Any) -> str | None:
    return _too_large(x, args[5])


def rms_norm_declines(_gpu: Gpu, x: Tensor, *args: Any) -> str | None:
    channels = x.shape[1]
    if channels > (_THREADS if channels % RUN else _THREADS * RUN):
        return f"the kernel takes up to {_THREADS} channels, or a multiple of {RUN} up to {_THREADS * RUN}"
    return _too_large(x, args[3])


KERNELS = [
    Kernel(op="group_norm_stats3d", family="norm3d", run=stats, declines=stats_declines),
    *with_out(
        Kernel(op="group_norm_silu_pad3d", family="norm3d", run=group_norm, declines=group_norm_declines)
    ),
    *with_out(Kernel(op="rms_norm_silu_pad3d", family="norm3d", run=rms_norm, declines=rms_norm_declines)),
]
