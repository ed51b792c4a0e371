"""Repeats a call's allocations and launches when its arguments look the same as before.

Checks, backend choice and launch planning depend only on what the arguments look like, and they are most
of a small call's host time. Only descriptions are kept, never tensors.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.torch_private import torch_is_watching
from kitchen_core._engine import calling
from kitchen_core._engine.signature import signature
from kitchen_core._machine import launch_trace, platform

_MOST_SCRIPTS = 1024


class _Launch(NamedTuple):
    launcher: Callable[..., Any]
    device: platform.Device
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
            platform.current.launch(launcher, device, arguments)
        return slots[self.result] if isinstance(self.result, int) else tuple([slots[i] for i in self.result])


# By signature. None marks a call that cannot be replayed.
_scripts: dict[Hashable, Script | None] = {}


def _write_script(trace: launch_trace.Trace, args: Sequence[Any], result: Any) -> Script | None:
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


def replayed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. It must do nothing but check its arguments and call ops that only return tensors."""
    if torch.compiler.is_compiling():
        return function(*args)
    key = None if torch_is_watching() or calling.is_recording() else signature(function, args)
    if key is None:
        return function(*checks.plain(args))
    script = _scripts.get(key)
    if script:
        return script.run(args)
    if key in _scripts:
        return function(*args)
    with launch_trace.tracing() as trace:
        result = function(*args)
    if len(_scripts) >= _MOST_SCRIPTS:
        _scripts.clear()
    if trace.replayable:
        _scripts[key] = _write_script(trace, args, result)
    return result
