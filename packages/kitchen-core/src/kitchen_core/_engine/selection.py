"""The user's choice of backends: priority, disabled names, and the override of each thread."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kitchen_core._base.checks import either
from kitchen_core._base.errors import BackendNotFoundError
from kitchen_core._engine import functions
from kitchen_core._engine.declaration import declared
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.plugin import UnavailableError

BACKENDS = ("hip", "cuda", "eager")
# comfy-kitchen's other backends. Programs written for it name them, so they are accepted and do nothing.
_FOREIGN = ("ascend", "tilelang", "triton")


class _Override(threading.local):
    backend: str | None = None


priority: tuple[str, ...] = BACKENDS
disabled: frozenset[str] = frozenset()
override = _Override()


def _known(name: str) -> str:
    if name not in BACKENDS and name not in _FOREIGN:
        raise BackendNotFoundError(name, f"the name must be {either(BACKENDS)}")
    return name


def set_backend_priority(priority: Iterable[str]) -> None:
    """Set the order in which backends are tried, for the whole process. One left out is never chosen.

    torch calls a Radeon "cuda", so in a list without "hip", "cuda" stands for both.
    """
    names = list(map(_known, [priority] if isinstance(priority, str) else priority))
    if "cuda" in names and "hip" not in names:
        names.insert(names.index("cuda"), "hip")
    globals()["priority"] = tuple(names)


def disable_backend(name: str) -> None:
    """Stop using a backend, in the whole process."""
    global disabled
    disabled = disabled | {_known(name)}


def enable_backend(name: str) -> None:
    """Undo `disable_backend`."""
    global disabled
    disabled = disabled - {_known(name)}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Try this backend first, in this thread. Calls that it cannot take go on down the priority list."""
    previous = override.backend
    if _known(name) in BACKENDS:
        reason = "it is disabled" if name in disabled else _survey(name)[1]
        if reason:
            raise BackendNotFoundError(name, reason)
        override.backend = name
    try:
        yield
    finally:
        override.backend = previous


def order() -> tuple[str, ...]:
    """The backends that this thread tries, disabled ones too."""
    return (override.backend, *priority) if override.backend else priority


def prefers(backend: str) -> bool:
    """Whether this thread would try the backend's kernels before the references."""
    tried = (name for name in order() if name not in disabled and name in (backend, "eager"))
    return next(tried, None) == backend


def list_backends() -> dict[str, dict[str, Any]]:
    """The state of each backend. `capabilities` has the ops and functions that it runs on any device."""
    surveys = {name: _survey(name) for name in (*BACKENDS, *_FOREIGN)}
    return {
        name: {
            "available": reason is None,
            "disabled": name in disabled,
            "unavailable_reason": reason,
            "capabilities": sorted(ops),
        }
        for name, (ops, reason) in surveys.items()
    }


def _survey(backend: str) -> tuple[set[str], str | None]:
    """The ops that a backend has here, and the reason if there are none."""
    if backend == "eager":
        return {*declared, *functions.public_functions}, None
    if backend in _FOREIGN:
        return set(), "Kitchen has no such backend"
    devices = [device for device in platform.current.devices() if device.backend == backend]
    if not devices:
        return set(), f"torch sees no {backend} device"
    ops: set[str] = set()
    reasons: dict[str, None] = {}
    for device in devices:
        for plugin in discovery.plugins.values():
            try:
                gpu = plugin.gpu(device)
            except UnavailableError as error:
                reasons[str(error)] = None
            else:
                ops.update(kernel.op for kernel in gpu.kernels if kernel.family not in gpu.disabled)
                reasons.update(dict.fromkeys(gpu.disabled.values()))
    return ops | functions.carried_by(ops), None if ops else "; ".join(
        reasons
    ) or "no installed wheel has a kernel for it"
