"""Float operands that broadcast to an op's main input."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._ops.common.chunks import chunks


def check_broadcasts(op: str, argument: str, value: Tensor, to: Tensor) -> None:
    check_broadcasts_to(op, argument, value, to.shape, to.device)


def check_broadcasts_to(
    op: str,
    argument: str,
    value: Any,
    full: Sequence[int],
    device: torch.device,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    checks.tensor(op, argument, value, dtypes, device=device)
    shape = value.shape
    for axis in range(-len(shape), 0):
        if shape[axis] != 1 and (-axis > len(full) or shape[axis] != full[axis]):
            checks.refuse(op, argument, f"of shape {tuple(shape)}", f"broadcastable to {tuple(full)}")


def in_slabs(main: Tensor, *operands: Tensor) -> Iterator[list[Tensor]]:
    """Small views of `main`, in order and of whole rows, each with the operands' parts that meet it."""
    rank = max(2, main.ndim, *(operand.ndim for operand in operands))
    if main.numel():
        yield from _split([tensor[(None,) * (rank - tensor.ndim)] for tensor in (main, *operands)], 0)


def _split(tensors: list[Tensor], axis: int) -> Iterator[list[Tensor]]:
    main = tensors[0]
    if axis == main.ndim - 1:
        yield tensors
        return
    for part in chunks(main.shape[axis], 4 * main.numel() // main.shape[axis]):
        count = part.stop - part.start
        slabs = [t if t.shape[axis] == 1 else t.narrow(axis, part.start, count) for t in tensors]
        yield from _split(slabs, axis + 1)
