"""How a hook finds its place in ComfyUI or comfy-kitchen, both of which change from week to week."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class MisfitError(Exception):
    """A hook does not fit what it found."""


def find(path: str) -> Any:
    """`path` is "module", or "module:attribute"."""
    try:
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError) as error:
        raise MisfitError(f"there is no {path.replace(':', '.')}") from error


def _require_parameters(path: str, *names: str) -> Any:
    """The function at `path`, whose parameters must start with these."""
    function = find(path)
    found = list(inspect.signature(function).parameters)
    if found[: len(names)] != list(names):
        raise MisfitError(f"{path.replace(':', '.')} takes ({', '.join(found)})")
    return function


@dataclass(frozen=True)
class Site:
    """What a hook is given. All that it changes through this is undone with `undo`."""

    undo: ExitStack
    peer: Any
    # The public functions that have kernels, and that the user has not skipped.
    served: Collection[str]

    def is_enabled(self) -> bool:
        """comfy-kitchen's own `disable_backend` governs the calls that miss its registry too."""
        return self.peer.registry.is_available("kitchen")

    def replace(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrapping(self, path: str, *parameters: str) -> Callable[[_Function], _Function]:
        """The decorated function takes the place of the one at `path`, and gets it as its first argument."""
        stock = _require_parameters(path, *parameters)
        module, _, attribute = path.partition(":")
        parent, _, name = attribute.rpartition(".")

        def decorate(function: _Function) -> _Function:
            @functools.wraps(stock)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(stock, *args, **kwargs)

            self.replace(find(f"{module}:{parent}" if parent else module), name, wrapper)
            return function

        return decorate
