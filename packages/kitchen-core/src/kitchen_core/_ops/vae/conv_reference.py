"""The convolution in plain PyTorch."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.overlap import same_view
from kitchen_core._ops.vae.conv_parts import fold_filters, parts

Ints = Sequence[int]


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


def _convolve(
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
        spans = (frames, rows, slice(0, width))
        starts = [spans[i].start * stride[i] - padding[2 * i] for i in range(3)]
        extents = [(spans[i].stop - spans[i].start - 1) * stride[i] + taps[i] for i in range(3)]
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


def reference(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    upsample: bool,
) -> None:
    filters = fold_filters(weight).to(weight.dtype) if upsample else weight[None]
    for part in parts(out, bias, residual, item_bias, upsample):
        operands = x[part.items], filters[part.phase], part.bias, part.residual
        _convolve(part.out, *operands, stride, part.padding(padding))
