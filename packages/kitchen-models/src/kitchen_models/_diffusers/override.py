"""Gives one module another `forward`. Its class stays, since diffusers finds blocks by their class."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Change(NamedTuple):
    """A step of a plan: `module` is to run `function(module, *settings, ...)` as its `method`."""

    module: nn.Module
    function: Callable[..., Any]
    settings: tuple[Any, ...] = ()
    # For the report. A change that only serves another has none.
    note: str | None = None
    method: str = "forward"

    def make(self) -> None:
        """A partial, unlike a closure, follows the module through `deepcopy` and pickle."""
        vars(self.module)[self.method] = partial(self.function, self.module, *self.settings)


class Options(NamedTuple):
    # The linear layers that will be quantized by the time the changes are made.
    to_quantize: Container[nn.Module] = ()


# Plans the changes to a module and its parts, and makes none. Of two changes to a module, its parent's wins.
Fusion = Callable[[Any, Options], Iterable[Change]]


def stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def pass_through(_module: nn.Module, x: Tensor) -> Tensor:
    """For a step that its neighbour has taken over."""
    return x


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced it. A hook that was removed leaves the class's own method behind."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial):
        return not getattr(forward.func, "__module__", "").startswith(__package__)
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
