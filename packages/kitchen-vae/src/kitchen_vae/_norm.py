"""Runs the norm kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.vae.group_stats import stats_shape
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel, scratch
from kitchen_vae._tensors import RUN, aligned, per_channel, strided, volume, with_out

# One block takes the RMS of a pixel, with a thread for each run of channels.
_THREADS = 256


def stats(gpu: Gpu, out: Tensor, x: Tensor, num_groups: int, across_frames: bool, eps: float) -> None:
    if x.numel() == 0:
        out.fill_(torch.nan)
        return
    batch, channels, frames, _, _ = shape = x.shape
    gpu.launch(
        "group_stats",
        x=strided(x),
        shape=shape,
        dtype=DTYPE_CODES[x.dtype],
        moments=scratch(x, batch * frames * gpu.launchers.moment_blocks(shape) * channels * 8),
        stats=out,
        groups=num_groups,
        across_frames=across_frames,
        epsilon=eps,
    )


def own_stats(gpu: Gpu, x: Tensor, num_groups: int, across_frames: bool, eps: float) -> Tensor:
    out = scratch(x, 4 * math.prod(stats_shape(x, num_groups, across_frames))).view(torch.float32)
    stats(gpu, out, x, num_groups, across_frames, eps)
    return out


def _normalize(
    gpu: Gpu,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    given: Tensor | None,
    num_groups: int,
    across_frames: bool,
    eps: float,
    silu: bool,
    pad: Sequence[int],
    border: int,
    replicate_frames: bool,
    rms: bool = False,
) -> None:
    if x.numel() == 0:
        out.zero_()
        return
    x = volume(x)
    if given is None and num_groups:
        given = own_stats(gpu, x, num_groups, across_frames, eps)
    gpu.launch(
        "normalize",
        x=(x, x.stride()),
        out=(out, out.stride()),
        shape=x.shape,
        dtype=DTYPE_CODES[x.dtype],
        weight=per_channel(weight),
        bias=per_channel(bias),
        rms=rms,
        epsilon=eps,
        stats=None if given is None else aligned(given),
        groups=num_groups,
        across_frames=across_frames,
        silu=silu,
        pad=pad,
        border=border,
        replicate_frames=replicate_frames,
    )


def _rms_norm(
    gpu: Gpu, out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> None:
    eps, silu, pad, border, replicate_frames = rest
    _normalize(gpu, out, x, weight, bias, None, 0, False, eps, silu, pad, border, replicate_frames, rms=True)


def _too_large(x: Tensor, pad: Sequence[int] = (0, 0, 0, 0)) -> str | None:
    if (x.shape[4] + pad[0] + pad[1]) * (x.shape[3] + pad[2] + pad[3]) >= 1 << 30:
        return "a frame has 2^30 pixels or more"
    return None


def _stats_declines(gpu: Gpu, x: Tensor, num_groups: int, across_frames: bool, *_: Any) -> str | None:
    reason = _too_large(x)
    if reason or not (across_frames and num_groups and x.numel()):
        return reason
    # One block merges them, and it must not take long.
    moments = x.shape[2] * gpu.launchers.moment_blocks(x.shape) * x.shape[1] // num_groups
    return "a group spans 2^26 partial sums or more" if moments >= 1 << 26 else None


def _group_norm_declines(gpu: Gpu, x: Tensor, *args: Any) -> str | None:
    return _too_large(x, args[7]) or _stats_declines(gpu, x, *args[3:5])


def _rms_norm_declines(_gpu: Gpu, x: Tensor, *args: Any) -> str | None:
    channels = x.shape[1]
    if channels > (_THREADS if channels % RUN else _THREADS * RUN):
        return f"the kernel takes up to {_THREADS} channels, or a multiple of {RUN} up to {_THREADS * RUN}"
    return _too_large(x, args[4])


KERNELS = [
    Kernel(op="group_norm_stats3d", family="norm3d", run=stats, declines=_stats_declines),
    *with_out(
        Kernel(
            op="group_norm_silu_pad3d",
            family="norm3d",
            run=_normalize,
            declines=_group_norm_declines,
            replayable=True,
        )
    ),
    *with_out(
        Kernel(
            op="rms_norm_silu_pad3d",
            family="norm3d",
            run=_rms_norm,
            declines=_rms_norm_declines,
            replayable=True,
        )
    ),
]
