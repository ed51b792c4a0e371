"""Repeats a call's allocations and launches when its arguments look the same as before.

Checks, backend choice and launch planning depend only on what the arguments look like, and they are most
of a small call's host time. Only descriptions are kept, never tensors.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch.compiler import is_compiling

from kitchen_core._base import checks
from kitchen_core._base.torch_private import torch_is_watching
from kitchen_core._engine import recorder, script
from kitchen_core._engine.signature import signature
from kitchen_core._machine import launch_trace

_MOST_SCRIPTS = 1024

# By signature. None marks a call that cannot be replayed.
_scripts: dict[Hashable, script.Script | None] = {}


def replayed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. It must only check its arguments, take views, and call ops that return tensors."""
    if is_compiling():
        return function(*args)
    key = None if torch_is_watching() or recorder.current.calls is not None else signature(function, args)
    if key is None:
        return function(*checks.plain(args))
    known = _scripts.get(key)
    if known:
        return known(args)
    if key in _scripts:
        return function(*args)
    with launch_trace.tracing() as trace:
        result = function(*args)
    if trace.replayable:
        if len(_scripts) >= _MOST_SCRIPTS:
            _scripts.clear()
        _scripts[key] = script.write(trace, args, result)
    return result
