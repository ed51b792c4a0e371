"""The public functions, each with the op that carries it. Programs written for comfy-kitchen ask by name."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from kitchen_core._engine.declaration import Declaration

_Function = TypeVar("_Function", bound=Callable[..., Any])


class PublicFunction(NamedTuple):
    call: Callable[..., Any]
    # Of several ops, the one that does most of the work. None for a function that launches nothing.
    op: Declaration | None
    # The second names that comfy-kitchen's registry has for it, each with the keywords that it implies.
    aliases: Mapping[str, Mapping[str, Any]]
    # comfy-kitchen tells the compiler that each result is laid out like its input, and the compiler checks.
    peer_keeps_layout: bool
    # Takes the arguments as comfy-kitchen's registry passes them, which is mostly as `call` does.
    for_peer: Callable[..., Any]


public_functions: dict[str, PublicFunction] = {}


def public(
    op: Declaration | None,
    *,
    aliases: Mapping[str, Mapping[str, Any]] | None = None,
    peer_keeps_layout: bool = False,
    for_peer: Callable[..., Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Lists a function, and leaves it as it is."""

    def enter(function: _Function) -> _Function:
        public_functions[function.__name__] = PublicFunction(
            function, op, aliases or {}, peer_keeps_layout, for_peer or function
        )
        return function

    return enter


def carried_by(ops: Collection[str]) -> set[str]:
    return {name for name, function in public_functions.items() if function.op and function.op.name in ops}
