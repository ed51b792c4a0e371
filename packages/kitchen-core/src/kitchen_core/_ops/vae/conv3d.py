"""3-D convolution with zero padding, bias and residual."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.checks import refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.overlap import same_view
from kitchen_core._ops.vae.volumes import VolumeOp, is_count, random_volume

# In the op, `stride` is (D, H, W), and `padding` is (before, after) for each of them in turn.
Ints = Sequence[int]

_STRIDES = "an integer of at least 1, or three of them"
_PADDINGS = "an integer of at least 0, or three items, each such an integer or a pair (before, after)"


def result_shape(
    x: Tensor, weight: Tensor, _bias: object, _residual: object, stride: Ints, padding: Ints
) -> Ints:
    (batch, _, *extents), (filters, _, *taps) = x.shape, weight.shape
    return (
        batch,
        filters,
        *[(extents[i] + padding[2 * i] + padding[2 * i + 1] - taps[i]) // stride[i] + 1 for i in range(3)],
    )


def _check(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Ints,
    padding: Ints,
) -> None:
    checks.tensor(op, "x", x, FLOATS, ndim=5)
    device = x.device
    checks.tensor(op, "weight", weight, (x.dtype,), ndim=5, device=device)
    if len(stride) != 3 or not all(is_count(step, 1) for step in stride):
        refuse(op, "stride", tuple(stride), _STRIDES)
    if len(padding) != 6 or not all(is_count(amount) for amount in padding):
        refuse(op, "padding", tuple(padding), _PADDINGS)
    (_, channels, *extents), (filters, weight_channels, *taps) = x.shape, weight.shape
    if weight_channels != channels:
        refuse(
            op, "weight", f"of shape {tuple(weight.shape)}", f"of shape (K, {channels}, T, R, S), to match x"
        )
    padded = [extents[i] + padding[2 * i] + padding[2 * i + 1] for i in range(3)]
    if not all(1 <= taps[i] <= padded[i] for i in range(3)):
        refuse(
            op,
            "weight",
            f"a kernel of {tuple(taps)}",
            f"from (1, 1, 1) to the padded input's {tuple(padded)}",
        )
    if bias is not None:
        checks.tensor(op, "bias", bias, FLOATS, shape=(filters,), device=device)
    if residual is not None:
        shape = result_shape(x, weight, bias, residual, stride, padding)
        checks.tensor(op, "residual", residual, (x.dtype,), shape=shape, device=device)


def _with_cudnn(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Ints,
    padding: Ints,
) -> None:
    """PyTorch's own steps, at its speed: sums are fp32, but each step rounds to the dtype of x."""
    both = [min(padding[i], padding[i + 1]) for i in (0, 2, 4)]
    rest = [padding[i] - both[i // 2] for i in (4, 5, 2, 3, 0, 1)]
    x = (functional.pad(x, rest) if any(rest) else x).contiguous(memory_format=torch.channels_last_3d)
    weight = weight.contiguous(memory_format=torch.channels_last_3d)
    # cuDNN's strides are 32-bit. Any step past the padded input gives the same single output.
    stride = [
        min(step, extent + 2 * pad) for step, extent, pad in zip(stride, x.shape[2:], both, strict=True)
    ]
    # A tensor that is also contiguous leaves cuDNN's choice of layout open.
    direct = out.is_contiguous(memory_format=torch.channels_last_3d) and not x.is_contiguous()
    if direct and out.data_ptr() % 16 == 0 and not (residual is not None and same_view(out, residual)):
        cudnn = torch.backends.cudnn
        settings = cudnn.benchmark, cudnn.deterministic, x.dtype == torch.float32 and cudnn.allow_tf32
        result = torch.cudnn_convolution(x, weight, both, stride, (1, 1, 1), 1, *settings, out=out)
    else:
        result = functional.conv3d(x, weight, None, tuple(stride), both)
    if bias is not None:
        result.add_(bias.view(-1, 1, 1, 1))
    if residual is not None:
        torch.add(result, residual, out=out)
    elif result is not out:
        out.copy_(result)


def _window(x: Tensor, starts: Ints, extents: Ints) -> Tensor:
    """Part of a (C, D, H, W) tensor in fp32. It is zero where it reaches outside."""
    window = x.new_zeros((x.shape[0], *extents), dtype=torch.float32)
    inside = window
    for axis, (start, extent) in enumerate(zip(starts, extents, strict=True), 1):
        first, last = max(start, 0), min(start + extent, x.shape[axis])
        if first >= last:
            return window
        x, inside = x.narrow(axis, first, last - first), inside.narrow(axis, first - start, last - first)
    inside.copy_(x)
    return window


def _reference(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Ints,
    padding: Ints,
) -> None:
    if x.is_cuda and torch.version.cuda and x.numel() and torch.backends.cudnn.enabled:
        _with_cudnn(out, x, weight, bias, residual, stride, padding)
        return
    batch, filters, depth, height, width = out.shape
    taps, weight = weight.shape[2:], weight.float()
    # PyTorch may unfold its input, so the pieces are sized by that.
    row_elements = width * max(filters, x.shape[1] * max(math.prod(taps), math.prod(stride)))
    for n, frames, rows in itertools.product(
        range(batch), chunks(depth, height * row_elements), chunks(height, row_elements)
    ):
        parts = (frames, rows, slice(0, width))
        starts = [parts[i].start * stride[i] - padding[2 * i] for i in range(3)]
        extents = [(parts[i].stop - parts[i].start - 1) * stride[i] + taps[i] for i in range(3)]
        target = out[n, :, frames, rows]
        if x.shape[1]:
            sums = functional.conv3d(_window(x[n], starts, extents), weight, None, tuple(stride))
        else:
            sums = torch.zeros_like(target, dtype=torch.float32)
        if bias is not None:
            sums += bias.view(-1, 1, 1, 1)
        if residual is not None:
            sums += residual[n, :, frames, rows]
        target.copy_(sums)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, channels, filters, stride, padding, tolerance in [
        (torch.float16, 32, 32, (1, 1, 1), (2, 0, 1, 1, 1, 1), 1.5e-3),
        (torch.bfloat16, 16, 3, (1, 2, 2), (1, 1, 0, 1, 0, 1), 1.2e-2),
    ]:
        x = random_volume(generator, dtype, 1, channels, 2, 4, 5)
        weight = random_volume(generator, dtype, filters, channels, 3, 3, 3) / 16
        bias = torch.randn(filters, generator=generator).to(dtype)
        residual = random_volume(generator, dtype, *result_shape(x, weight, None, None, stride, padding))
        yield Sample(
            f"{dtype}, {channels} to {filters}", (x, weight, bias, residual, stride, padding), tolerance
        )


CONV3D = VolumeOp(
    "fp16_conv3d(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding)",
    _check,
    result_shape,
    _reference,
    _samples,
)


def _flat_padding(padding: object) -> Ints:
    items = padding if isinstance(padding, (tuple, list)) else [padding] * 3
    pairs = [item if isinstance(item, (tuple, list)) else (item, item) for item in items]
    if len(pairs) != 3 or not all(
        len(pair) == 2 and is_count(pair[0]) and is_count(pair[1]) for pair in pairs
    ):
        refuse("fp16_conv3d", "padding", repr(padding), _PADDINGS)
    return (*pairs[0], *pairs[1], *pairs[2])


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
) -> Tensor:
    """conv3d(x, weight) + bias + residual, summed in fp32, with channels last. It takes bf16 too.

    x is (N, C, D, H, W) and weight is (K, C, T, R, S). `padding` is with zeros: one amount, or one for each
    of D, H and W, where a pair is (before, after). `((2, 0), 1, 1)` makes a 3 x 3 x 3 kernel causal in time.
    """
    stride, padding = checks.plain(stride), checks.plain(padding)
    strides = stride if isinstance(stride, (tuple, list)) else (stride,) * 3
    return CONV3D(x, weight, bias, residual, strides, _flat_padding(padding), out=out)
