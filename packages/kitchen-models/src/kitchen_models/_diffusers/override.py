"""Gives one module another `forward`. Its class stays, since diffusers finds blocks by their class."""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from kitchen_models._attention import Router
from kitchen_models._linear import is_watched


class Change(NamedTuple):
    """A step of a plan: `module` is to run `function(module, *settings, ...)` as its `forward`."""

    module: nn.Module
    # None gives it back its class's own.
    function: Callable[..., Any] | None
    settings: tuple[Any, ...] = ()
    # For the report. A change that only serves another has none.
    note: str | None = None
    # Why it was left as it is.
    reason: str | None = None
    # Further methods that it replaces, by name.
    methods: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    # It never calls PyTorch's attention, so there is nothing to route.
    has_own_attention: bool = False

    def make(self) -> None:
        """A partial, unlike a closure, follows the module through `deepcopy` and pickle."""
        if self.function is None:
            vars(self.module).pop("forward", None)
        else:
            vars(self.module)["forward"] = partial(self.function, self.module, *self.settings)
        vars(self.module).update(
            {name: partial(method, self.module) for name, method in self.methods.items()}
        )


class Options(NamedTuple):
    # The linear layers that will be quantized by the time the changes are made.
    to_quantize: Container[nn.Module] = ()
    # Whether to take the convolutions, with the norms around them, and whether in INT8 where that can be.
    convolutions: bool = True
    int8: bool = False
    # Whether a block's result must be contiguous, as it must in a model that no family knows.
    contiguous: bool = True
    # Where a fused block sends its attention. None is PyTorch's.
    router: Router | None = None


# Plans the changes to a module and its parts, and makes none. Of two changes to a module, its parent's wins.
Fusion = Callable[[Any, Options], Iterable[Change]]


def stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def pass_through(_module: nn.Module, x: Tensor) -> Tensor:
    """For a step that its neighbour has taken over."""
    return x


def runs(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether a call of the module reaches that function, seen by no hook but those of offloading."""
    forward = vars(module).get("forward")
    while wrapped := getattr(forward, "__wrapped__", None):
        forward = wrapped
    return isinstance(forward, partial) and forward.func is function and not is_watched(module)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced it. A hook that was removed leaves the class's own method behind."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial):
        return not getattr(forward.func, "__module__", "").startswith(__package__)
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
