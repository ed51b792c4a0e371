"""Upsampling and a bias for each batch item, reduced to plain convolutions on views of the output.

After nearest-neighbour doubling, a 3 x 3 window holds just 2 x 2 different pixels. So each of the four
phases (row % 2, column % 2) of the output is a 2 x 2 convolution of x itself, with sums of the filter's taps.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def fold_filters(weight: Tensor) -> Tensor:
    """(..., 3, 3) to the four phases' filters, as fp32 (4, ..., 2, 2)."""

    def fold(taps: Tensor, axis: int) -> list[Tensor]:
        a, b, c = taps.unbind(axis)
        return [torch.stack([a, b + c], axis), torch.stack([a + b, c], axis)]

    return torch.stack([phase for rows in fold(weight.float(), -2) for phase in fold(rows, -1)])


class Part(NamedTuple):
    items: slice
    upsampled: bool
    phase: int  # 2 * (row % 2) + column % 2
    out: Tensor
    bias: Tensor | None
    residual: Tensor | None

    def padding(self, whole: Sequence[int]) -> Sequence[int]:
        """(before, after) for D, H and W, given those of the whole convolution."""
        row, column = divmod(self.phase, 2)
        return (*whole[:2], 1 - row, row, 1 - column, column) if self.upsampled else whole


def parts(
    out: Tensor, bias: Tensor | None, residual: Tensor | None, item_bias: Tensor | None, upsample: bool
) -> Iterator[Part]:
    """`out` and `residual` are (N, K, D, H, W), and `item_bias` is (N, K)."""
    batches = [(slice(None), bias)]
    if item_bias is not None and residual is None and item_bias.dtype == out.dtype:
        residual = item_bias[:, :, None, None, None].expand_as(out)
    elif item_bias is not None:
        sums = item_bias.float() if bias is None else item_bias.float() + bias
        batches = [(slice(item, item + 1), row) for item, row in enumerate(sums)]
    elif not upsample:  # The usual call, in which views would only cost host time.
        yield Part(slice(None), False, 0, out, bias, residual)
        return
    for items, vector in batches:
        for phase in range(4 if upsample else 1):
            pixels = (slice(phase // 2, None, 2), slice(phase % 2, None, 2)) if upsample else ()
            index: tuple[Any, ...] = (items, ..., *pixels)
            yield Part(
                items, upsample, phase, out[index], vector, None if residual is None else residual[index]
            )
