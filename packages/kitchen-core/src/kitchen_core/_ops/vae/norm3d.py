"""A video VAE's norms, each followed by SiLU and padding: GroupNorm by frame, and RMS norm by pixel."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.checks import plain, refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.vae.volumes import VolumeOp, is_count, random_volume

# (left, right, top, bottom, front)
Pad = Sequence[int]


def _check_groups(op: str, x: Tensor, num_groups: int, used: bool = True) -> None:
    if not is_count(num_groups, 1) or (used and x.shape[1] % num_groups):
        refuse(
            op, "num_groups", repr(num_groups), f"a positive integer that divides x's {x.shape[1]} channels"
        )


def _check_stats(op: str, x: Tensor, num_groups: int, eps: float) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=5)
    _check_groups(op, x, num_groups)
    checks.finite(op, "eps", eps, at_least=0)


def _check_norm(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pad: Pad,
    _silu: bool,
    zero_pad: bool,
) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=5)
    _, channels, _, height, width = x.shape
    if weight is None and bias is not None:
        refuse(op, "bias", "given without a weight", "None unless there is a weight")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            checks.tensor(op, name, value, FLOATS, shape=(channels,), device=x.device)
    checks.finite(op, "eps", eps, at_least=0)
    if not isinstance(pad, (tuple, list)) or len(pad) != 5 or not all(is_count(amount) for amount in pad):
        refuse(op, "pad", repr(pad), "five integers of at least 0: (left, right, top, bottom, front)")
    if not zero_pad and any(pad[i] > 0 and pad[i] >= (width, height)[i // 2] for i in range(4)):
        allowed = (
            f"less than the width {width} and the height {height} that it mirrors, unless zero_pad is set"
        )
        refuse(op, "pad", repr(pad), allowed)


def _check_group_norm(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    stats: Tensor | None,
    *rest: Any,
) -> None:
    _check_norm(op, x, weight, bias, *rest)
    _check_groups(op, x, num_groups, used=weight is not None)
    if stats is not None:
        if weight is None:
            refuse(op, "stats", "given without a weight", "None unless there is a weight")
        checks.tensor(op, "stats", stats, (torch.float32,), shape=stats_shape(x, num_groups), device=x.device)


def stats_shape(x: Tensor, num_groups: int) -> tuple[int, int, int]:
    return x.shape[0] * x.shape[2], num_groups, 2


def _padded_shape(x: Tensor, *args: Any) -> tuple[int, ...]:
    batch, channels, frames, height, width = x.shape
    left, right, top, bottom, front = args[-3]
    return batch, channels, front + frames, top + height + bottom, left + width + right


def _strips(x: Tensor) -> Iterator[tuple[int, int, slice, Tensor]]:
    """(batch item, frame, rows, a fresh fp32 copy of them as (rows, W, C)), through all of x."""
    batch, channels, frames, height, width = x.shape
    for b, t, rows in itertools.product(range(batch), range(frames), chunks(height, width * channels)):
        strip = x[b, :, t, rows].permute(1, 2, 0)
        yield b, t, rows, strip.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _stats_reference(stats: Tensor, x: Tensor, num_groups: int, eps: float) -> None:
    if x.numel() == 0:
        stats.fill_(torch.nan)
        return
    mean, variance = stats.view(x.shape[0], x.shape[2], num_groups, 2).zero_().unbind(-1)
    for b, t, rows, strip in _strips(x):
        # Merges each strip's moments into those of the rows above it, so no two large numbers cancel.
        strip_variance, strip_mean = torch.var_mean(
            strip.unflatten(2, (num_groups, -1)), (0, 1, 3), correction=0
        )
        share, shift = 1 - rows.start / rows.stop, strip_mean - mean[b, t]
        variance[b, t] += share * (strip_variance - variance[b, t]) + share * (1 - share) * shift * shift
        mean[b, t] += share * shift
    variance.copy_((variance + eps).rsqrt() + (variance - variance))


def _fill(
    out: Tensor, x: Tensor, normalize: Callable[[int, Tensor], None], pad: Pad, silu: bool, zero_pad: bool
) -> None:
    """`normalize(b * T + t, strip)` works in place."""
    left, right, top, bottom, front = pad
    _, _, frames, height, width = x.shape
    (out if zero_pad else out[:, :, :front]).zero_()
    out = out[:, :, front:]
    for b, t, rows, strip in _strips(x):
        normalize(b * frames + t, strip)
        result = functional.silu(strip, inplace=True) if silu else strip
        out[b, :, t, top + rows.start : top + rows.stop, left : left + width] = result.permute(2, 0, 1)
    for axis, before, extent, after in (
        () if zero_pad else ((3, top, height, bottom), (4, left, width, right))
    ):
        for start, source, count in (
            (0, before + 1, before),
            (before + extent, before + extent - 1 - after, after),
        ):
            if count:
                out.narrow(axis, start, count).copy_(out.narrow(axis, source, count).flip(axis))


def _group_norm_reference(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    stats: Tensor | None,
    eps: float,
    *rest: Any,
) -> None:
    if weight is not None and stats is None:
        stats = x.new_empty(stats_shape(x, num_groups), dtype=torch.float32)
        _stats_reference(stats, x, num_groups, eps)

    def normalize(frame: int, strip: Tensor) -> None:
        if weight is not None and stats is not None:
            mean, rstd = stats[frame].repeat_interleave(x.shape[1] // num_groups, 0).unbind(1)
            strip.sub_(mean).mul_(rstd * weight)
        if bias is not None:
            strip.add_(bias)

    _fill(out, x, normalize, *rest)


def _rms_norm_reference(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *rest: Any
) -> None:
    def normalize(_frame: int, strip: Tensor) -> None:
        mean_square = strip.square().mean(-1, keepdim=True)
        # The difference turns an infinite sum into NaN, where the root alone would give plausible zeros.
        strip.mul_((mean_square + eps).rsqrt() + (mean_square - mean_square))
        if weight is not None:
            strip.mul_(weight)
        if bias is not None:
            strip.add_(bias)

    _fill(out, x, normalize, *rest)


def _rms_norm_samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, channels, zero_pad, tolerance in [
        (torch.float16, 96, False, 3e-4),
        (torch.bfloat16, 32, True, 2e-3),
        (torch.float32, 16, False, 1e-5),
        (torch.float16, 6, True, 3e-4),
    ]:
        x = random_volume(generator, dtype, 1, channels, 1, 4, 6) + 1
        weight, bias = (torch.randn(channels, generator=generator).to(dtype) for _ in range(2))
        args = (x, weight, bias, 1e-6, (1, 1, 1, 0, 1), True, zero_pad)
        yield Sample(f"{dtype}, {channels} channels", args, tolerance)


def _group_norm_samples(generator: torch.Generator) -> Iterator[Sample]:
    for label, args, tolerance in _rms_norm_samples(generator):
        yield Sample(label, (*args[:3], 2, None, *args[3:]), tolerance)


def _stats_samples(generator: torch.Generator) -> Iterator[Sample]:
    for label, args, _ in _rms_norm_samples(generator):
        yield Sample(label, (args[0], 2, 1e-6), 1e-5)


_AFTER = "float eps, int[] pad, bool silu, bool zero_pad"

GROUP_NORM_STATS = Op(
    "group_norm_stats3d(Tensor x, int num_groups, float eps) -> Tensor",
    "kitchen-vae",
    _check_stats,
    lambda x, num_groups, _: x.new_empty(stats_shape(x, num_groups), dtype=torch.float32),
    _stats_reference,
    _stats_samples,
)
GROUP_NORM = VolumeOp(
    f"group_norm_silu_pad3d(Tensor x, Tensor? weight, Tensor? bias, int num_groups, Tensor? stats, {_AFTER})",
    _check_group_norm,
    _padded_shape,
    _group_norm_reference,
    _group_norm_samples,
)
RMS_NORM = VolumeOp(
    f"rms_norm_silu_pad3d(Tensor x, Tensor? weight, Tensor? bias, {_AFTER})",
    _check_norm,
    _padded_shape,
    _rms_norm_reference,
    _rms_norm_samples,
)


@public(GROUP_NORM_STATS)
def group_norm_stats3d(x: Tensor, num_groups: int = 32, eps: float = 1e-6) -> Tensor:
    """(mean, 1 / sqrt(var + eps)) by frame and group of x (B, C, T, H, W), as fp32 (B * T, groups, 2)."""
    return GROUP_NORM_STATS(x, plain(num_groups), plain(eps))


@public(GROUP_NORM.allocating, aliases={"group_norm_silu_pad3d_out": {}})
def group_norm_silu_pad3d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    pad: Pad = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Tensor | None = None,
    stats: Tensor | None = None,
) -> Tensor:
    """GroupNorm of each frame of x (B, C, T, H, W), then SiLU, then padding. No weight means no norm.

    `pad` is (left, right, top, bottom, front). W and H are mirrored, or filled with zeros if `zero_pad`; the
    frames in front are zeros. With `stats` from `group_norm_stats3d`, x may be a strip of the frames.
    """
    num_groups, eps, pad = plain(num_groups), plain(eps), plain(pad)
    return GROUP_NORM(x, weight, bias, num_groups, stats, eps, pad, bool(silu), bool(zero_pad), out=out)


@public(RMS_NORM.allocating)
def rms_norm_silu_pad3d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    pad: Pad = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """RMS norm over the channels of each pixel of x (B, C, T, H, W), then SiLU, then padding.

    Without a weight the norm is still taken. The other arguments are those of `group_norm_silu_pad3d`.
    """
    return RMS_NORM(x, weight, bias, plain(eps), plain(pad), bool(silu), bool(zero_pad), out=out)
