"""What a call looks like: all that its checks, its backend and its launches depend on."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from kitchen_core._engine import dispatch, selection, tuning
from kitchen_core._machine import platform, plugin

# No kernel asks more of an address.
_ALIGNMENT = 16
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SCALARS = frozenset({bool, int, float, str, torch.dtype})


def is_plain(value: Any, grad_enabled: bool) -> bool:
    """Whether this is a tensor whose memory tells all: no subclass, no gradient, no pending negation."""
    return type(value) in _PLAIN_TYPES and not ((grad_enabled and value.requires_grad) or value.is_neg())


def signature(function: Hashable, args: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """A key for caches. None unless the arguments are plain tensors, scalars, and lists of those."""
    key: list[Any] = [
        function, selection.override.backend, selection.priority, selection.disabled, dispatch.failures,
        tuning.current.table, platform.current, plugin.held_to_portable,
    ]  # fmt: skip
    return tuple(key) if _describe(args, key, torch.is_grad_enabled(), platform.current.place_of) else None


def _describe(values: Iterable[Any], key: list[Any], grad: bool, place_of: Callable[[Tensor], Any]) -> bool:
    for value in values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) in _SCALARS:
            key += kind, value  # 256.0 equals 256, but fails a check that 256 passes.
        elif kind in _PLAIN_TYPES:
            if (grad and value.requires_grad) or value.is_neg() or value.layout is not torch.strided:
                return False
            key += place_of(value), value.dtype, value.shape, value.stride(), value.data_ptr() % _ALIGNMENT
        elif isinstance(value, (tuple, list)):
            key += kind, len(value)
            if not _describe(value, key, grad, place_of):
                return False
        else:
            return False
    return True
