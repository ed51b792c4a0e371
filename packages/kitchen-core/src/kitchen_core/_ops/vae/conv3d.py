"""Convolution of volumes and of images, with zero padding, upsampling, bias and residual."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.checks import refuse
from kitchen_core._base.dtypes import FLOATS, dtype_name
from kitchen_core._base.problem import Described
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.vae.conv_reference import reference
from kitchen_core._ops.vae.volumes import VolumeOp, is_count, one_frame, random_values, random_volume

# In the op, `stride` is (D, H, W), and `padding` is (before, after) for each of them in turn.
Ints = Sequence[int]

# By the number of axes that a filter slides along.
_COUNTS, _TAPS = {2: "two", 3: "three"}, {2: "R, S", 3: "T, R, S"}
_STRIDES = "an integer of at least 1, or {} of them"
_PADDINGS = "an integer of at least 0, or {} items, each such an integer or a pair (before, after)"


def _padded_extents(x: Tensor, padding: Ints, upsample: bool) -> list[int]:
    extents = [*x.shape[2:-2], *(2 * extent if upsample else extent for extent in x.shape[-2:])]
    return [extent + padding[2 * i] + padding[2 * i + 1] for i, extent in enumerate(extents)]


def result_shape(x: Tensor, weight: Tensor, *args: Any) -> Ints:
    stride, padding, upsample = args[-3:]
    extents = _padded_extents(x, padding, upsample)
    steps = [(extent - weight.shape[2 + i]) // stride[i] + 1 for i, extent in enumerate(extents)]
    return x.shape[0], weight.shape[0], *steps


def check_terms(
    op: str,
    shape: Ints,
    dtype: torch.dtype,
    device: torch.device,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
) -> None:
    """What is added to a result of this shape."""
    if bias is not None:
        checks.tensor(op, "bias", bias, FLOATS, shape=(shape[1],), device=device)
    if residual is not None:
        checks.tensor(op, "residual", residual, (dtype,), shape=shape, device=device)
    if item_bias is not None:
        checks.tensor(op, "item_bias", item_bias, FLOATS, shape=shape[:2], device=device)


def _check(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    upsample: bool,
    axes: int = 3,
) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=2 + axes)
    checks.tensor(op, "weight", weight, (x.dtype,), ndim=2 + axes, device=x.device)
    if len(stride) != axes or not all(is_count(step, 1) for step in stride):
        refuse(op, "stride", tuple(stride), _STRIDES.format(_COUNTS[axes]))
    if len(padding) != 2 * axes or not all(is_count(amount) for amount in padding):
        refuse(op, "padding", tuple(padding), _PADDINGS.format(_COUNTS[axes]))
    channels, taps = x.shape[1], tuple(weight.shape[2:])
    if weight.shape[1] != channels:
        allowed = f"of shape (K, {channels}, {_TAPS[axes]}), to match x"
        refuse(op, "weight", f"of shape {tuple(weight.shape)}", allowed)
    if upsample and (*taps[-2:], *stride[-2:], *padding[-4:]) != (3, 3, 1, 1, 1, 1, 1, 1):
        came = f"set with a kernel of {taps}, stride {tuple(stride)} and padding {tuple(padding)}"
        refuse(op, "upsample", came, "False unless H and W have 3 taps, stride 1 and padding 1")
    padded = _padded_extents(x, padding, upsample)
    if not all(1 <= taps[i] <= padded[i] for i in range(axes)):
        refuse(
            op, "weight", f"a kernel of {taps}", f"from {(1,) * axes} to the padded input's {tuple(padded)}"
        )
    if bias is not None or residual is not None or item_bias is not None:
        shape = result_shape(x, weight, stride, padding, upsample)
        check_terms(op, shape, x.dtype, x.device, bias, residual, item_bias)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Both sides round once, so they differ in a few last bits. Truncation would exceed the bounds."""
    for dtype, shape, filters, frames, stride, padding, upsample, tolerance in [
        (torch.float16, (1, 32, 2, 4, 5), 32, 2, (1, 1, 1), (1, 0, 1, 1, 1, 1), False, 2e-4),
        (torch.bfloat16, (1, 16, 2, 7, 9), 32, 1, (1, 2, 2), (0, 0, 0, 1, 0, 1), False, 1.6e-3),
        (torch.float16, (1, 16, 1, 7, 9), 3, 1, (1, 1, 1), (0, 0, 1, 1, 1, 1), True, 2e-4),
    ]:
        x = random_volume(generator, dtype, *shape)
        weight = random_volume(generator, dtype, filters, shape[1], frames, 3, 3) / 16
        bias = random_values(generator, dtype, filters)
        residual = random_volume(generator, dtype, *result_shape(x, weight, stride, padding, upsample))
        label = f"{dtype}, {shape[1]} to {filters}" + ", upsampled" * upsample
        yield Sample(label, (x, weight, bias, residual, None, stride, padding, upsample), tolerance)


def _problem(x: Tensor, weight: Tensor, *args: Any) -> Described:
    """Only plain convolutions of 16 bits are tuned."""
    stride, _, upsample = args[-3:]
    if upsample or max(stride) > 1 or x.dtype == torch.float32:
        return None
    batch, _, frames, height, width = result_shape(x, weight, *args)
    return (*weight.shape, dtype_name(x.dtype)), (batch * frames, height, width)


CONV3D = VolumeOp(
    "fp16_conv3d(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? item_bias, int[] stride, "
    "int[] padding, bool upsample)",
    _check,
    result_shape,
    reference,
    _samples,
    _problem,
)


def _geometry(op: str, stride: object, padding: object, axes: int) -> tuple[Ints, Ints]:
    """A caller's stride and padding, as the op takes them."""
    stride, padding = checks.plain(stride), checks.plain(padding)
    items = padding if isinstance(padding, (tuple, list)) else [padding] * axes
    pairs = [item if isinstance(item, (tuple, list)) else (item, item) for item in items]
    if len(pairs) != axes or not all(len(pair) == 2 and all(map(is_count, pair)) for pair in pairs):
        refuse(op, "padding", repr(padding), _PADDINGS.format(_COUNTS[axes]))
    strides: Any = stride if isinstance(stride, (tuple, list)) else (stride,) * axes
    return strides, tuple([amount for pair in pairs for amount in pair])


def _convolve(
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    stride: Any,
    padding: Any,
    upsample: bool,
    out: Tensor | None,
) -> Tensor:
    name, upsample = f"fp16_conv{axes}d", bool(upsample)
    strides, amounts = _geometry(name, stride, padding, axes)
    args = x, weight, bias, residual, item_bias, strides, amounts, upsample
    _check(name, *args, axes=axes)
    if axes == 3:
        return CONV3D.prechecked(name, *args, out=out)
    tensors = one_frame(x), one_frame(weight), bias, one_frame(residual), item_bias
    return CONV3D.on_one_frame(name, *tensors, (1, *strides), (0, 0, *amounts), upsample, out=out)


@public(CONV3D.allocating, aliases={"fp16_conv3d_out": {}})
def fp16_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
    *,
    padding: int | Sequence[int | Sequence[int]] = 0,
    item_bias: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """conv3d(x, weight) + bias + residual, summed in fp32, with channels last. It takes bf16 too.

    x is (N, C, D, H, W) and weight is (K, C, T, R, S). `padding` is with zeros: one amount, or one for each
    of D, H and W, where a pair is (before, after). `((2, 0), 1, 1)` makes a 3 x 3 x 3 kernel causal in time.
    `item_bias` and `upsample` are those of `fp16_conv2d`.
    """
    return replayed(_convolve, 3, x, weight, bias, residual, item_bias, stride, padding, upsample, out)


@public(CONV3D.allocating)
def fp16_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
    *,
    padding: int | Sequence[int | Sequence[int]] = 0,
    item_bias: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """`fp16_conv3d` on one frame: x is (N, C, H, W) and weight is (K, C, R, S).

    `item_bias` (N, K) is added to each pixel of its batch item. `upsample` convolves x with each pixel
    doubled in H and W, without making that tensor. It needs 3 x 3 taps, stride 1 and padding 1.
    """
    return replayed(_convolve, 2, x, weight, bias, residual, item_bias, stride, padding, upsample, out)
