"""Whether strided tensors share memory, decided exactly: slices of one buffer may interleave."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from kitchen_core._base.checks import refuse
from kitchen_core._base.torch_private import is_functional_tensor, is_wrapper

# A step in bytes, and the least and greatest number of times that it may be taken.
_Term = tuple[int, int, int]
# Shape, strides and element size.
_Layout = tuple[Sequence[int], Sequence[int], int]


def _reaches(terms: Sequence[_Term], target: int) -> bool:
    """Whether some choice of steps adds up to `target`. The steps are distinct, and descend."""
    if not terms:
        return target == 0
    if target % math.gcd(*(term[0] for term in terms)):
        return False
    (step, least, most), *rest = terms
    low, high = sum(s * n for s, n, _ in rest), sum(s * n for s, _, n in rest)
    counts = range(max(least, -((high - target) // step)), min(most, (target - low) // step) + 1)
    return any(_reaches(rest, target - count * step) for count in counts)


@lru_cache(maxsize=256)
def _layout_repeats(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = sorted(
        ((step, 1 - n, n - 1) for n, step in zip(shape, strides, strict=True) if n > 1), reverse=True
    )
    return any(
        step == 0 or _reaches([(step, 1, most), *(axis for axis in axes[i + 1 :] if axis[0])], 0)
        for i, (step, _, most) in enumerate(axes)
    )


@lru_cache(maxsize=1024)
def _layouts_meet(a: _Layout, b: _Layout, distance: int) -> bool:
    bounds: dict[int, list[int]] = {}
    for side, sign, (shape, strides, size) in ((1, 1, a), (0, -1, b)):
        for n, step in ((size, 1), *((n, stride * size) for n, stride in zip(shape, strides, strict=True))):
            if n > 1 and step:
                bounds.setdefault(step, [0, 0])[side] += sign * (n - 1)
    return _reaches(
        sorted(((step, low, high) for step, (low, high) in bounds.items()), reverse=True), distance
    )


def _has_memory(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_wrapper(tensor):
        return False
    return not (tensor.is_meta or is_functional_tensor(tensor)) and tensor.numel() > 0


def same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape and dtype are known to be the same elements in the same order."""
    return _has_memory(a) and _has_memory(b) and a.data_ptr() == b.data_ptr() and a.stride() == b.stride()


def check_writable(op: str, argument: str, tensor: Tensor, /, **others: Tensor | None) -> None:
    """Refuse a tensor that overlaps itself or one of `others`. A traced call is checked when it runs."""
    if not _has_memory(tensor):
        return
    shape, strides = tensor.shape, tensor.stride()
    if _layout_repeats(shape, strides):
        came = f"a view that overlaps itself (shape {tuple(shape)}, strides {strides})"
        refuse(op, argument, came, "free of overlap, since it is written to")
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for name, other in others.items():
        if other is None or not _has_memory(other):
            continue
        address = other.data_ptr()
        if address >= end or address + other.untyped_storage().nbytes() <= start:
            continue
        layouts = (shape, strides, tensor.element_size()), (other.shape, other.stride(), other.element_size())
        if _layouts_meet(*layouts, address - tensor.data_ptr()):
            refuse(op, argument, f"a view that overlaps {name}", "apart from it, since it is written to")
