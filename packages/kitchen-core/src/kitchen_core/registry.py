"""Looks up an op by name and backend, as comfy-kitchen's `registry` does."""

from collections.abc import Callable, Mapping
from typing import Any

from kitchen_core._base.errors import BackendNotFoundError, BackendNotImplementedError, NoCapableBackendError
from kitchen_core._engine import functions, selection
from kitchen_core._engine.explanation import explain

__all__ = ["get_implementation"]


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
        with selection.use_backend(backend):
            if function is None or func_name not in selection.list_backends()[backend]["capabilities"]:
                raise BackendNotImplementedError(backend, func_name)
        function = selection.use_backend(backend)(function)
    if kwargs is not None:
        for step in explain(function, **kwargs).steps:
            if backend and step.backend != backend:
                raise NoCapableBackendError(func_name, {backend: step.reason})
    return function
