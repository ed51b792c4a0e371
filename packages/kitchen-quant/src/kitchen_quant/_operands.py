"""Describes views to the row kernels, and copies those that they cannot read in place."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES

# A RowOperand of csrc/arguments.h: dtype code, inner_rows, outer_bytes and inner_bytes.
Layout = tuple[int, int, int, int]


@lru_cache(maxsize=1024)
def _layout(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], full: Sequence[int], width: int
) -> Layout | None:
    """How to find the rows of a tensor that broadcasts to `full`, if two aligned strides reach them all."""
    if not shape or shape[-1] != width or strides[-1] != 1:
        return None
    levels: list[tuple[int, int]] = []  # (rows, bytes between them), innermost first
    for axis in range(-2, -len(full) - 1, -1):
        if full[axis] == 1:
            continue
        step = strides[axis] * dtype.itemsize if -axis <= len(shape) and shape[axis] != 1 else 0
        if levels and step == levels[-1][0] * levels[-1][1]:
            levels[-1] = levels[-1][0] * full[axis], levels[-1][1]
        else:
            levels.append((full[axis], step))
    if len(levels) > 2 or any(step % 16 for _, step in levels):
        return None
    if len(levels) == 2:
        return DTYPE_CODES[dtype], levels[0][0], levels[1][1], levels[0][1]
    return DTYPE_CODES[dtype], 0, 0, levels[0][1] if levels else 0


def padded(tensor: Tensor, width: int) -> Tensor:
    """A fresh contiguous copy, with zeros after each row up to `width`."""
    copy = tensor.new_empty(*tensor.shape[:-1], width)
    copy[..., : tensor.shape[-1]] = tensor
    copy[..., tensor.shape[-1] :] = 0
    return copy


def dense(tensor: Tensor, width: int) -> Tensor:
    """Contiguous, aligned rows of `width` elements: the tensor itself, if it has them."""
    if tensor.is_contiguous() and tensor.shape[-1] == width and tensor.data_ptr() % 16 == 0:
        return tensor
    return padded(tensor, width)


def widened(out: Tensor, width: int) -> Tensor:
    """Where a kernel writes rows of `width` elements. `trim` then completes `out`."""
    return out if out.shape[-1] == width else out.new_empty(*out.shape[:-1], width)


def trim(out: Tensor, written: Tensor) -> None:
    if written is not out:
        out.copy_(written[..., : out.shape[-1]])


def rows_of(tensor: Tensor, full: Sequence[int], width: int) -> tuple[Tensor, Layout]:
    """The tensor broadcast to `full` and padded to `width`, as a kernel's operand."""
    layout = _layout(tensor.dtype, tensor.shape, tensor.stride(), full, width)
    if layout and tensor.data_ptr() % 16 == 0 and width == full[-1]:
        return tensor, layout
    copy = padded(tensor.expand(*tensor.shape[:-1], full[-1]), width)
    if _layout(copy.dtype, copy.shape, copy.stride(), full, width) is None:
        copy = copy.expand(torch.broadcast_shapes(copy.shape, (*full[:-1], width))).contiguous()
    layout = _layout(copy.dtype, copy.shape, copy.stride(), full, width)
    assert layout
    return copy, layout
