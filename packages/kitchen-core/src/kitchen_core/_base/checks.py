"""Argument checks. Every refusal names the op, the argument, what came and what is allowed."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from kitchen_core._base.errors import ArgumentError


def refuse(op: str, argument: str, came: object, allowed: str) -> NoReturn:
    raise ArgumentError(f"{op}: {argument} is {came}; it must be {allowed}")


def plain(value: Any) -> Any:
    """The value with Python's numbers in place of NumPy's, inside a tuple or list too."""
    if value is None or isinstance(value, (int, float, Tensor)):
        return value
    if isinstance(value, (tuple, list)):
        items = [plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def either(choices: Collection[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


def one_of(op: str, argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        refuse(op, argument, repr(value), either(choices))


def finite(op: str, argument: str, value: object, at_least: float = -math.inf) -> None:
    if not isinstance(value, (int, float)) or not (-math.inf < value < math.inf and value >= at_least):
        bound = f" of at least {at_least}" if at_least > -math.inf else ""
        refuse(op, argument, repr(value), f"a finite number{bound}")


def tensor(
    op: str,
    argument: str,
    value: object,
    dtypes: Collection[torch.dtype],
    *,
    ndim: int | None = None,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, Tensor):
        refuse(op, argument, f"of type {type(value).__name__}", "a tensor")
    if value.dtype not in dtypes:
        refuse(op, argument, f"of dtype {value.dtype}", f"of dtype {either(dtypes)}")
    if ndim is not None and value.ndim != ndim:
        refuse(op, argument, f"of shape {tuple(value.shape)}", f"{ndim}-dimensional")
    if shape is not None and value.shape != shape:
        refuse(op, argument, f"of shape {tuple(value.shape)}", f"of shape {tuple(shape)}")
    if device is not None and value.device != device:
        refuse(op, argument, f"on {value.device}", f"on {device}, with the other operands")
