"""The norms in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from kitchen_core._ops.vae.group_stats import empty_stats, stats_reference, strips

# What padding puts around a frame. The values of `Border` in kitchen-vae's norm/args.h.
MIRROR, ZEROS, REPLICATE = range(3)

# normalize(batch item, frame, strip) works in place on fp32 (rows, W, C).
Normalize = Callable[[int, int, Tensor], None]


def _apply_affine(item: int, strip: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    if weight is not None:
        strip.mul_(weight[item] if weight.ndim == 2 else weight)
    if bias is not None:
        strip.add_(bias[item] if bias.ndim == 2 else bias)


def group_normalizer(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor | None,
    num_groups: int,
    across_frames: bool,
    eps: float,
) -> Normalize:
    if not num_groups:
        return lambda *_: None
    if stats is None:
        stats = empty_stats(x, num_groups, across_frames)
        stats_reference(stats, x, num_groups, across_frames, eps)

    def normalize(item: int, frame: int, strip: Tensor) -> None:
        pairs = stats[item if across_frames else item * x.shape[2] + frame]
        mean, rstd = pairs.repeat_interleave(x.shape[1] // num_groups, 0).unbind(1)
        _apply_affine(item, strip.sub_(mean).mul_(rstd), weight, bias)

    return normalize


def _extend(out: Tensor, axis: int, before: int, after: int, mirror: bool) -> None:
    """Fills both ends of an axis from what lies between them."""
    end = out.shape[axis] - after
    for start, count, edge, first in (
        (0, before, before, before + 1),
        (end, after, end - 1, end - 1 - after),
    ):
        if count:
            source = (
                out.narrow(axis, first, count).flip(axis) if mirror else out.narrow(axis, edge, 1).clone()
            )
            out.narrow(axis, start, count).copy_(source)


def _fill(
    out: Tensor,
    x: Tensor,
    normalize: Normalize,
    silu: bool,
    pad: Sequence[int],
    border: int,
    replicate_frames: bool,
) -> None:
    left, right, top, bottom, front, back = pad
    _, _, frames, _, width = x.shape
    for part in (out,) if border == ZEROS else (out[:, :, :front], out[:, :, front + frames :]):
        part.zero_()
    middle = out[:, :, front : front + frames]
    for b, t, rows, strip in strips(x):
        normalize(b, t, strip)
        result = functional.silu(strip, inplace=True) if silu else strip
        middle[b, :, t, top + rows.start : top + rows.stop, left : left + width] = result.permute(2, 0, 1)
    if border != ZEROS:
        _extend(middle, 3, top, bottom, border == MIRROR)
        _extend(middle, 4, left, right, border == MIRROR)
    if replicate_frames:
        _extend(out, 2, front, back, False)


def group_norm_reference(out: Tensor, x: Tensor, *args: Any) -> None:
    _fill(out, x, group_normalizer(x, *args[:-4]), *args[-4:])


def rms_norm_reference(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *rest: Any
) -> None:
    def normalize(item: int, _frame: int, strip: Tensor) -> None:
        mean_square = strip.square().mean(-1, keepdim=True)
        # The difference turns an infinite sum into NaN, where the root alone would give plausible zeros.
        strip.mul_((mean_square + eps).rsqrt() + (mean_square - mean_square))
        _apply_affine(item, strip, weight, bias)

    _fill(out, x, normalize, *rest)
