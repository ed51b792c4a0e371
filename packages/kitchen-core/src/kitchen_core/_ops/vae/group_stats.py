"""GroupNorm's statistics, of each frame or across the frames."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.checks import plain, refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.vae.volumes import is_count, random_volume

# The dtype and channels that reach each of a sweep's four kernels.
SWEEP_SAMPLES = ((torch.float16, 96), (torch.bfloat16, 32), (torch.float32, 16), (torch.float16, 6))


def check_groups(op: str, x: Tensor, num_groups: int, used: bool = True) -> None:
    if not is_count(num_groups, 1) or (used and x.shape[1] % num_groups):
        refuse(
            op, "num_groups", repr(num_groups), f"a positive integer that divides x's {x.shape[1]} channels"
        )


def _check(op: str, x: Tensor, num_groups: int, _across_frames: bool, eps: float) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=5)
    check_groups(op, x, num_groups)
    checks.finite(op, "eps", eps, at_least=0)


def stats_shape(x: Tensor, num_groups: int, across_frames: bool) -> tuple[int, int, int]:
    return x.shape[0] * (1 if across_frames else x.shape[2]), num_groups, 2


def empty_stats(x: Tensor, num_groups: int, across_frames: bool, _eps: float = 0) -> Tensor:
    return x.new_empty(stats_shape(x, num_groups, across_frames), dtype=torch.float32)


def strips(x: Tensor) -> Iterator[tuple[int, int, slice, Tensor]]:
    """(batch item, frame, rows, a fresh fp32 copy of them as (rows, W, C)), through all of x."""
    batch, channels, frames, height, width = x.shape
    for b, t, rows in itertools.product(range(batch), range(frames), chunks(height, width * channels)):
        strip = x[b, :, t, rows].permute(1, 2, 0)
        yield b, t, rows, strip.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def stats_reference(stats: Tensor, x: Tensor, num_groups: int, across_frames: bool, eps: float) -> None:
    if x.numel() == 0:
        stats.fill_(torch.nan)
        return
    mean, variance = stats.view(x.shape[0], -1, num_groups, 2).zero_().unbind(-1)
    for b, t, rows, strip in strips(x):
        # Merges each strip's moments into those of the rows before it, so no two large numbers cancel.
        at, earlier = ((b, 0), t * x.shape[3]) if across_frames else ((b, t), 0)
        strip_variance, strip_mean = torch.var_mean(
            strip.unflatten(2, (num_groups, -1)), (0, 1, 3), correction=0
        )
        share, shift = len(strip) / (earlier + rows.stop), strip_mean - mean[at]
        variance[at] += share * (strip_variance - variance[at]) + share * (1 - share) * shift * shift
        mean[at] += share * shift
    variance.copy_((variance + eps).rsqrt() + (variance - variance))


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, channels in SWEEP_SAMPLES:
        x = random_volume(generator, dtype, 1, channels, 2, 3, 4) + 1
        yield Sample(f"{dtype}, {channels} channels", (x, 2, channels == 32, 1e-6), 2e-6)


GROUP_NORM_STATS = Op(
    "group_norm_stats3d(Tensor x, int num_groups, bool across_frames, float eps) -> Tensor",
    "kitchen-vae",
    _check,
    empty_stats,
    stats_reference,
    _samples,
)


@public(GROUP_NORM_STATS)
def group_norm_stats3d(
    x: Tensor, num_groups: int = 32, eps: float = 1e-6, *, across_frames: bool = False
) -> Tensor:
    """(mean, 1 / sqrt(var + eps)) by frame and group of x (B, C, T, H, W), as fp32 (B * T, groups, 2).

    With `across_frames` they are those of `nn.GroupNorm`, as (B, groups, 2).
    """
    return GROUP_NORM_STATS(x, plain(num_groups), bool(across_frames), plain(eps))
