"""Describes tensors to the attention launchers, copying those that the kernels cannot read in place."""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES

# The tensor, its strides along batch, row and head, and its dtype.
View = tuple[Tensor, int, int, int, int]


def view(x: Tensor, row_axis: int) -> View:
    """x is (B, T, H, D) if `row_axis` is 1, and (B, H, T, D) if it is 2. D is padded to a multiple of 8."""
    strides, channels = x.stride(), x.shape[3]
    if strides[3] != 1 or (strides[0] | strides[1] | strides[2] | channels) % 8 or x.data_ptr() % 16:
        x = _padded_copy(x, 8)
        strides = x.stride()
    return x, strides[0], strides[row_axis], strides[3 - row_axis], DTYPE_CODES[x.dtype]


def volume(x: Tensor) -> tuple[Any, ...]:
    """x is (B, T, H, W, heads, D): the tensor, five strides, and its dtype."""
    if x.stride(5) != 1 or any(n % 8 for n in (*x.stride()[:5], x.shape[5])) or x.data_ptr() % 16:
        x = _padded_copy(x, 8)
    return x, *x.stride()[:5], DTYPE_CODES[x.dtype]


def _padded_copy(x: Tensor, multiple: int) -> Tensor:
    width = x.shape[-1]
    copy = (x.new_zeros if width % multiple else x.new_empty)(*x.shape[:-1], width + -width % multiple)
    copy[..., :width] = x
    return copy


def writable(out: Tensor) -> Tensor:
    """`out`, or a wider tensor to copy it from afterwards."""
    width = out.shape[-1]
    return out.new_empty(*out.shape[:-1], width + -width % 8) if width % 8 else out


def packed(x: Tensor) -> Tensor:
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _mask(mask: Tensor, *strides: int) -> tuple[Any, ...]:
    return mask, *strides, DTYPE_CODES.get(mask.dtype, 0), mask.dtype == torch.bool


def key_mask(mask: Tensor | None) -> tuple[Any, ...] | None:
    """Of shape (B or 1, keys)."""
    if mask is None:
        return None
    mask = mask if mask.stride(1) == 1 else packed(mask)
    return _mask(mask, mask.stride(0) if len(mask) > 1 else 0, 0, 0)


def row_mask(rows: Tensor | None) -> tuple[Any, ...] | None:
    """Of shape (B or 1, H or 1, rows or 1, 1)."""
    return None if rows is None else _mask(rows, *_broadcast_strides(rows))


def _broadcast_strides(mask: Tensor) -> list[int]:
    return [mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in (0, 2, 1)]


def full_mask(mask: Tensor | None, keys: int) -> tuple[Any, ...] | None:
    """Of shape (B or 1, H or 1, rows or 1, keys or 1). It is read four keys at a time."""
    if mask is None:
        return None
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:3])].expand(-1, -1, -1, keys)
    strides = mask.stride()
    if strides[3] != 1 or (strides[0] | strides[1] | strides[2] | keys) % 4 or mask.data_ptr() % 16:
        mask = _padded_copy(mask, 4)
    return _mask(mask, *_broadcast_strides(mask))
