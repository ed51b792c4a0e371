"""Repeats a call's allocations and launches when its arguments look the same as before.

Checks, backend choice and launch planning depend only on what the arguments look like, and they are most
of a small call's host time. Only descriptions are kept, never tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core import _checks, _dispatch, _op, _platform, _selection, _trace

_MOST_SCRIPTS = 1024
# No kernel asks more of an address.
_ALIGNMENT = 16
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})


class _Launch(NamedTuple):
    launcher: Callable[..., Any]
    device: _platform.Device
    arguments: list[Any]
    # (index in `arguments`, slot) for each tensor.
    tensors: list[tuple[int, int]]


class Script(NamedTuple):
    """Slots number the call's arguments, then the allocations."""

    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    device: torch.device
    launches: list[_Launch]
    result: int | list[int]

    def run(self, args: Sequence[Any]) -> Any:
        slots = [*args]
        for shape, dtype in self.allocations:
            slots.append(torch.empty(*shape, dtype=dtype, device=self.device))
        for launcher, device, template, tensors in self.launches:
            arguments = template.copy()
            for index, slot in tensors:
                arguments[index] = slots[slot]
            _platform.current.launch(launcher, device, arguments)
        return slots[self.result] if isinstance(self.result, int) else tuple([slots[i] for i in self.result])


def _write_script(trace: _trace.Trace, args: Sequence[Any], result: Any) -> Script | None:
    """None unless the kernels were handed just the call's own tensors, and wrote every output themselves."""
    tensors = [value for value in (*args, *trace.outputs) if isinstance(value, Tensor)]
    slots = {
        id(value): slot for slot, value in enumerate((*args, *trace.outputs)) if isinstance(value, Tensor)
    }
    handed = {id(value) for *_, values in trace.launches for value in values if isinstance(value, Tensor)}
    written = {id(output) for output in trace.outputs}
    returned = result if isinstance(result, tuple) else (result,)
    if not (len(slots) == len(tensors) and written.issuperset(map(id, returned))):
        return None
    if not written <= handed <= slots.keys():
        return None
    # An op with an empty output fills its others without a launch, though a later op's kernel may read them.
    if not all(out.is_contiguous() and out.ndim and out.numel() for out in trace.outputs):
        return None
    launches = [
        _Launch(
            launcher,
            device,
            [None if isinstance(value, Tensor) else value for value in values],
            [(index, slots[id(value)]) for index, value in enumerate(values) if isinstance(value, Tensor)],
        )
        for launcher, device, values in trace.launches
    ]
    allocations = [(tuple(out.shape), out.dtype) for out in trace.outputs]
    places = [slots[id(out)] for out in returned]
    return Script(allocations, returned[0].device, launches, places if returned is result else places[0])


def _signature(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that decides what the call does. None for a call that is not to be replayed."""
    key: list[Any] = [function, _selection.override.backend, _selection.priority, _selection.disabled]
    grad = torch.is_grad_enabled()
    for value in args:
        kind = type(value)
        if kind in _SCALARS:
            key += kind, value  # 256.0 equals 256, but fails a check that 256 passes.
        elif _op.is_plain(value, grad):
            device = _platform.current.device_of(value)
            if device is None:
                return None
            key.append((device, value.dtype, value.shape, value.stride(), value.data_ptr() % _ALIGNMENT))
        else:
            return None
    return tuple(key)


def replayed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. It must do nothing but check its arguments and call ops that only return tensors."""
    if torch.compiler.is_compiling():
        return function(*args)
    key = None if _op.torch_is_watching() or _op.is_recording() else _signature(function, args)
    if key is None:
        return function(*_checks.plain(args))
    script = _dispatch.scripts.get(key)
    if script:
        return script.run(args)
    if key in _dispatch.scripts:
        return function(*args)
    with _trace.tracing() as trace:
        result = function(*args)
    if len(_dispatch.scripts) >= _MOST_SCRIPTS:
        _dispatch.scripts.clear()
    if trace.replayable:
        _dispatch.scripts[key] = _write_script(trace, args, result)
    return result
