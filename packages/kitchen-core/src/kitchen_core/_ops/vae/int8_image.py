"""An image as the INT8 convolution reads it: rotated along its channels, and quantized in patches.

Each patch has one scale and its own copy of the pixels around it. So all nine taps of an output pixel share a
scale, and the convolution adds integers from start to end.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.checks import plain, refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.codes import quantize_rows, rotate
from kitchen_core._ops.vae.group_stats import check_groups
from kitchen_core._ops.vae.norm3d import check_affine
from kitchen_core._ops.vae.norm_reference import group_normalizer
from kitchen_core._ops.vae.volumes import one_frame, random_values

ROTATION = 64
LONGEST_SIDE = 16
# One block of the quantizer holds a pixel. Nine taps of this many codes are far from overflowing an int32.
MOST_CHANNELS = 4096


class Int8Image(NamedTuple):
    """What `group_norm_silu_int8` gives to `int8_conv2d`. Its layout may change between releases."""

    # (N, patches down, patches across, patch height + 2, patch width + 2, C)
    codes: Tensor
    # (N, patches down, patches across)
    scales: Tensor
    height: int
    width: int
    dtype: torch.dtype


def codes_shape(batch: int, channels: int, height: int, width: int) -> tuple[int, ...]:
    """The fewest patches that cover the image, and then the smallest."""
    down, across = ceil_div(height, LONGEST_SIDE), ceil_div(width, LONGEST_SIDE)
    return batch, down, across, ceil_div(height, down) + 2, ceil_div(width, across) + 2, channels


def check_channels(op: str, argument: str, shape: tuple[int, ...], channels: int) -> None:
    if channels % ROTATION or not 0 < channels <= MOST_CHANNELS:
        allowed = f"of {ROTATION} to {MOST_CHANNELS} channels, in a multiple of {ROTATION}"
        refuse(op, argument, f"of shape {shape}", allowed)


def _check(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, num_groups: int, eps: float, _silu: bool
) -> None:
    """No groups means no norm."""
    checks.tensor(op, "x", x, FLOATS, ndim=4)
    check_channels(op, "x", tuple(x.shape), x.shape[1])
    if x.shape[2] == 0 or x.shape[3] == 0:
        refuse(op, "x", f"of shape {tuple(x.shape)}", "at least one pixel high and wide")
    if num_groups != 0 or weight is not None or bias is not None:
        check_groups(op, x, num_groups)
    check_affine(op, x, weight, bias, eps)


def _outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    shape = codes_shape(*x.shape)
    return x.new_empty(shape, dtype=torch.int8), x.new_empty(shape[:3], dtype=torch.float32)


def _reference(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> None:
    codes, scales = outputs
    batch, down, across, rows, columns, channels = codes.shape
    (height, width), size = x.shape[2:], rows * columns * channels
    normalize = group_normalizer(one_frame(x), weight, bias, None, num_groups, False, eps)
    for item, bands in itertools.product(range(batch), chunks(down, 4 * across * size)):
        top, bottom = bands.start * (rows - 2) - 1, bands.stop * (rows - 2) + 1
        strip = x[item, :, max(top, 0) : bottom].permute(1, 2, 0)
        strip = strip.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        normalize(item, 0, strip)
        strip = rotate(functional.silu(strip, inplace=True) if silu else strip, ROTATION)
        margins = (1, across * (columns - 2) + 1 - width, max(-top, 0), max(bottom - height, 0))
        patches = functional.pad(strip, (0, 0, *margins)).unfold(0, rows, rows - 2)
        values = patches.unfold(1, columns, columns - 2).movedim(2, 4).reshape(-1, size)
        quantize_rows(codes[item, bands].view(-1, size), scales[item, bands].view(-1, 1), values)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype in FLOATS:
        x = random_values(generator, dtype, 1, 3, 17, 64).movedim(3, 1)
        # Without a norm the codes are exact. With one, a few round the other way.
        yield Sample(f"{dtype}", (x, None, None, 0, 0.0, False), 0.0)
        yield Sample(
            f"{dtype}, normalized", (x, *random_values(generator, dtype, 2, 64), 4, 1e-6, True), 3e-3
        )


QUANTIZE_IMAGE = Op(
    "group_norm_silu_int8(Tensor x, Tensor? weight, Tensor? bias, int num_groups, float eps, bool silu) "
    "-> (Tensor, Tensor)",
    "kitchen-vae",
    _check,
    _outputs,
    _reference,
    _samples,
)


@public(QUANTIZE_IMAGE)
def group_norm_silu_int8(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    silu: bool = True,
) -> Int8Image:
    """`group_norm_silu2d`, rotated and quantized for `int8_conv2d` with no rounding in between."""
    name, num_groups = QUANTIZE_IMAGE.name, plain(num_groups)
    checks.tensor(name, "x", x, FLOATS, ndim=4)
    check_groups(name, x, num_groups)
    codes, scales = replayed(QUANTIZE_IMAGE, x, weight, bias, num_groups, plain(eps), bool(silu))
    return Int8Image(codes, scales, x.shape[2], x.shape[3], x.dtype)
