"""A VAE's norms, each followed by SiLU and padding: GroupNorm, and RMS norm by pixel."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.checks import plain, refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.vae.group_stats import SWEEP_SAMPLES, check_groups, stats_shape
from kitchen_core._ops.vae.norm_reference import (
    MIRROR,
    REPLICATE,
    ZEROS,
    group_norm_reference,
    rms_norm_reference,
)
from kitchen_core._ops.vae.volumes import VolumeOp, is_count, one_frame, random_values, random_volume

# (left, right, top, bottom, front, back). A caller may leave out the last.
Pad = Sequence[int]

_PADS = "five integers of at least 0, (left, right, top, bottom, front), or six with the frames at the back"
_WEIGHTLESS = "given without a weight", "None unless there is a weight"


def check_affine(op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            checks.tensor(op, name, value, FLOATS, device=x.device)
            if value.shape != (x.shape[:2] if value.ndim == 2 else x.shape[1:2]):
                allowed = f"of shape {tuple(x.shape[1:2])} or {tuple(x.shape[:2])}"
                refuse(op, name, f"of shape {tuple(value.shape)}", allowed)
    checks.finite(op, "eps", eps, at_least=0)


def _check_padding(op: str, x: Tensor, pad: Pad, border: int, replicate_frames: bool) -> None:
    _, _, frames, height, width = x.shape
    if len(pad) != 6 or not all(is_count(amount) for amount in pad):
        refuse(op, "pad", repr(pad), _PADS)
    checks.one_of(op, "border", border, (MIRROR, ZEROS, REPLICATE))
    extents = (width, width, height, height, frames, frames)
    if border == MIRROR and any(pad[i] > 0 and pad[i] >= extents[i] for i in range(4)):
        allowed = (
            f"less than the width {width} and the height {height} that it mirrors, unless zero_pad is set"
        )
        refuse(op, "pad", repr(pad), allowed)
    replicated = [border == REPLICATE] * 4 + [replicate_frames] * 2
    if any(replicated[i] and pad[i] > 0 and extents[i] == 0 for i in range(6)):
        refuse(op, "pad", repr(pad), f"0 where x, of shape {tuple(x.shape)}, has nothing to replicate")


def _check_rms_norm(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, _silu: bool, *padding: Any
) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=5)
    check_affine(op, x, weight, bias, eps)
    _check_padding(op, x, *padding)


def _check_group_norm(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor | None,
    num_groups: int,
    across_frames: bool,
    *rest: Any,
) -> None:
    """No groups means no norm."""
    _check_rms_norm(op, x, weight, bias, *rest)
    if num_groups != 0 or weight is not None:
        check_groups(op, x, num_groups)
    elif bias is not None or stats is not None:
        refuse(op, "stats" if bias is None else "bias", *_WEIGHTLESS)
    if stats is not None:
        shape = stats_shape(x, num_groups, across_frames)
        checks.tensor(op, "stats", stats, (torch.float32,), shape=shape, device=x.device)


def _padded_shape(x: Tensor, *args: Any) -> tuple[int, ...]:
    batch, channels, frames, height, width = x.shape
    left, right, top, bottom, front, back = args[-3]
    return batch, channels, front + frames + back, top + height + bottom, left + width + right


def _rms_norm_samples(generator: torch.Generator) -> Iterator[Sample]:
    tolerances = {torch.float16: 2e-4, torch.bfloat16: 1.6e-3, torch.float32: 2e-6}
    for (dtype, channels), border in zip(SWEEP_SAMPLES, (MIRROR, ZEROS, REPLICATE, ZEROS), strict=True):
        x = random_volume(generator, dtype, 1, channels, 1, 4, 6) + 1
        weight, bias = random_values(generator, dtype, 2, channels)
        args = (x, weight, bias, 1e-6, True, (1, 1, 1, 0, 1, 0), border, border == REPLICATE)
        yield Sample(f"{dtype}, {channels} channels", args, tolerances[dtype])


def _group_norm_samples(generator: torch.Generator) -> Iterator[Sample]:
    for sample in _rms_norm_samples(generator):
        yield sample._replace(args=(*sample.args[:3], None, 2, False, *sample.args[3:]))


_BEFORE = "Tensor x, Tensor? weight, Tensor? bias"
_AFTER = "float eps, bool silu, int[] pad, int border, bool replicate_frames"

GROUP_NORM = VolumeOp(
    f"group_norm_silu_pad3d({_BEFORE}, Tensor? stats, int num_groups, bool across_frames, {_AFTER})",
    _check_group_norm,
    _padded_shape,
    group_norm_reference,
    _group_norm_samples,
)
RMS_NORM = VolumeOp(
    f"rms_norm_silu_pad3d({_BEFORE}, {_AFTER})",
    _check_rms_norm,
    _padded_shape,
    rms_norm_reference,
    _rms_norm_samples,
)


def _padding(
    op: str, pad: Pad, zero_pad: bool, replicate_pad: bool, replicate_frames: bool
) -> tuple[Pad, int, bool]:
    """A caller's padding, as the ops take it."""
    pad = plain(pad)
    if not isinstance(pad, (tuple, list)) or len(pad) not in (5, 6) or not all(map(is_count, pad)):
        refuse(op, "pad", repr(pad), _PADS)
    if zero_pad and replicate_pad:
        refuse(op, "replicate_pad", "set together with zero_pad", "False if zero_pad is set")
    return (
        (*pad, 0)[:6],
        ZEROS if zero_pad else REPLICATE if replicate_pad else MIRROR,
        bool(replicate_frames),
    )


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
    *,
    across_frames: bool = False,
    replicate_pad: bool = False,
    replicate_frames: bool = False,
) -> Tensor:
    """GroupNorm of each frame of x (B, C, T, H, W), then SiLU, then padding. No weight means no norm.

    With `across_frames` the statistics span the frames, as `nn.GroupNorm`'s do. With `stats` from
    `group_norm_stats3d`, x may be a strip of the frames. `weight` and `bias` are (C,) or (B, C).

    `pad` is (left, right, top, bottom, front), and optionally back. W and H are mirrored, unless `zero_pad`
    or `replicate_pad` is set. Added frames are zeros, unless `replicate_frames` is set.
    """
    name, num_groups = "group_norm_silu_pad3d", plain(num_groups)
    checks.tensor(name, "x", x, FLOATS, ndim=5)
    check_groups(name, x, num_groups, used=weight is not None)
    norm = weight, bias, stats, 0 if weight is None else num_groups, bool(across_frames), plain(eps)
    args = x, *norm, bool(silu), *_padding(name, pad, zero_pad, replicate_pad, replicate_frames)
    _check_group_norm(name, *args)
    return GROUP_NORM.prechecked(name, *args, out=out)


@public(GROUP_NORM.allocating)
def group_norm_silu2d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    silu: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`nn.GroupNorm` of x (N, C, H, W), then SiLU, with channels last.

    The norm is taken without a weight too. `weight` and `bias` are (C,) or (N, C).
    """
    return replayed(_group_norm2d, x, weight, bias, num_groups, eps, silu, out)


def _group_norm2d(
    x: Tensor, weight: Any, bias: Any, num_groups: int, eps: float, silu: bool, out: Tensor | None
) -> Tensor:
    name, num_groups, eps = "group_norm_silu2d", plain(num_groups), plain(eps)
    checks.tensor(name, "x", x, FLOATS, ndim=4)
    check_groups(name, x, num_groups)
    check_affine(name, x, weight, bias, eps)
    args = one_frame(x), weight, bias, None, num_groups, False, eps, bool(silu), (0,) * 6, MIRROR, False
    return GROUP_NORM.on_one_frame(name, *args, out=out)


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
    *,
    replicate_pad: bool = False,
    replicate_frames: bool = False,
) -> Tensor:
    """RMS norm over the channels of each pixel of x (B, C, T, H, W), then SiLU, then padding.

    Without a weight the norm is still taken. The other arguments are those of `group_norm_silu_pad3d`.
    """
    name = "rms_norm_silu_pad3d"
    padding = _padding(name, pad, zero_pad, replicate_pad, replicate_frames)
    args = x, weight, bias, plain(eps), bool(silu), *padding
    _check_rms_norm(name, *args)
    if weight is None and bias is not None:
        refuse(name, "bias", *_WEIGHTLESS)
    return RMS_NORM.prechecked(name, *args, out=out)
