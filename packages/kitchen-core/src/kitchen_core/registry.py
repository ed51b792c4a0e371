"""comfy-kitchen's `registry`: selects backends, and looks up a function by name and backend."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kitchen_core._base.errors import (
    ArgumentError,
    BackendError,
    BackendNotFoundError,
    BackendNotImplementedError,
    NoCapableBackendError,
)
from kitchen_core._engine import functions, selection
from kitchen_core._engine.explanation import explain
from kitchen_core._engine.selection import list_backends, use_backend

__all__ = [
    "disable",
    "enable",
    "get_capable_backend",
    "get_implementation",
    "is_available",
    "list_backends",
    "selection_state",
    "set_priority",
    "use_backend",
    "validate_backend_for_call",
]


class ValidationResult(NamedTuple):
    success: bool
    failed_param: str | None = None
    failure_reason: str | None = None


def disable(backend_name: str) -> None:
    selection.disable_backend(backend_name)


def enable(backend_name: str) -> None:
    selection.enable_backend(backend_name)


def set_priority(priority_list: list[str]) -> None:
    selection.set_backend_priority(priority_list)


def is_available(backend_name: str) -> bool:
    """Whether it is here, and not disabled."""
    state = list_backends().get(backend_name)
    return state is not None and state["available"] and not state["disabled"]


def selection_state() -> tuple[tuple[str, ...], frozenset[str], frozenset[str], str | None]:
    """The priority, the backends that are here, those that are disabled, and this thread's override."""
    here = frozenset(name for name, state in list_backends().items() if state["available"])
    return selection.priority, here, selection.disabled, selection.override.backend


def validate_backend_for_call(
    backend_name: str, func_name: str, kwargs: Mapping[str, Any]
) -> ValidationResult:
    """Whether the backend takes the call. With no arguments, whether it has the function."""
    try:
        get_implementation(func_name, backend_name, kwargs or None)
    except (ArgumentError, BackendError) as error:
        return ValidationResult(
            False, "__backend__" if isinstance(error, BackendError) else "call", str(error)
        )
    return ValidationResult(True)


def get_capable_backend(func_name: str, kwargs: Mapping[str, Any] | None = None) -> str:
    """The first backend in the order that takes the call."""
    failures = {}
    for backend in selection.order():
        result = validate_backend_for_call(backend, func_name, kwargs or {})
        if result.success:
            return backend
        failures[backend] = str(result.failure_reason)
    raise NoCapableBackendError(func_name, failures)


def get_implementation(
    func_name: str, backend: str | None = None, kwargs: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The function called `func_name`. With a `backend`, it runs as under `use_backend(backend)`.

    `kwargs` are the arguments of an intended call. If they are given, `backend` must take that call.
    """
    listed = functions.public_functions.get(func_name)
    function = listed.call if listed else None
    if backend is None:
        if function is None:
            raise NoCapableBackendError(func_name, dict.fromkeys(selection.BACKENDS, "there is no such op"))
    else:
        if backend not in selection.BACKENDS:
            raise BackendNotFoundError(backend, "Kitchen does not have it")
        with use_backend(backend):
            if function is None or func_name not in list_backends()[backend]["capabilities"]:
                raise BackendNotImplementedError(backend, func_name)
        function = use_backend(backend)(function)
    if kwargs is not None:
        for step in explain(function, **kwargs).steps:
            if backend and step.backend != backend:
                raise NoCapableBackendError(func_name, {backend: step.reason})
    return function
