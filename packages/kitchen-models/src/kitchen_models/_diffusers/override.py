"""Gives one module another `forward`. Its class stays, since diffusers finds blocks by their class."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def override(module: nn.Module, forward: Callable[..., Any], *args: Any) -> None:
    """A partial, unlike a closure, follows the module through `deepcopy` and pickle."""
    vars(module)["forward"] = partial(forward, module, *args)


def restore(module: nn.Module) -> None:
    vars(module).pop("forward", None)


def stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced it. A hook that was removed leaves the class's own method behind."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial):
        return not getattr(forward.func, "__module__", "").startswith(__package__)
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def class_name(module: object) -> str:
    """Empty unless the class is diffusers' own: a user's subclass may compute something else."""
    return type(module).__name__ if type(module).__module__.startswith("diffusers.") else ""
