"""Gives a transformer block a fused `forward`, which steps aside whenever it could differ from the stock one.

A fused block calls its linear layers, and skips the modules between them. So each call first looks that those
are still what diffusers made, and that no hook, processor or function mode would miss its turn.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor, nn
from torch.nn import functional

from kitchen_core._sdk import torch_private
from kitchen_models._attention import Router
from kitchen_models._diffusers.override import (
    Change,
    Fusion,
    Options,
    has_foreign_forward,
    runs,
    stock_forward,
)
from kitchen_models._diffusers.twins import Twin, apart
from kitchen_models._linear import is_watched

NOTE = "fused block"
# Settings of diffusers' modules that change what they compute, and that no fused block reads.
_SETTINGS = (
    "approximate", "is_causal", "norm_type", "only_cross_attention", "rescale_output_factor",
    "residual_connection", "scale_qk",
)  # fmt: skip


class Part(NamedTuple):
    """A module that a fused block skips."""

    name: str
    kind: type
    processor: type | None
    parts: tuple["Part", ...]


class Wiring(NamedTuple):
    # forward(block, router, ...) has the stock arguments that it knows. It returns None to step aside.
    forward: Callable[..., Any]
    arguments: tuple[str, ...]
    parts: tuple[Part, ...]
    drops: bool


def block_fusion(forward: Callable[..., Any], twins: Callable[[], Iterator[Twin]]) -> Fusion:
    """For blocks that are built like one of the twins, on which `forward` is checked."""
    arguments, entry = tuple(inspect.signature(forward).parameters)[2:], _entry_of(forward)

    @cache
    def models() -> list[nn.Module]:
        with apart():
            return [twin.model for twin in twins()]

    def fuse(block: nn.Module, options: Options) -> Iterator[Change]:
        model = next((model for model in models() if _is_like(block, model)), None)
        if model is None or not _starts_with(type(block).forward, arguments):
            yield Change(block, None, reason="not fused: its parts or arguments are not the usual ones")
            return
        drops = any(module.p for module in block.modules() if isinstance(module, nn.Dropout))
        parts = _parts(model)
        yield Change(block, entry, (Wiring(forward, arguments, parts, drops), options.router), NOTE)
        yield from (Change(norm, _lend) for norm in _owners(block, parts))

    return fuse


def _entry_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `_fused`, which pickle finds. torch.compile gives up on code that it has compiled 8 times."""
    entry = FunctionType(_fused.__code__.replace(), globals())
    entry.__module__, entry.__qualname__ = forward.__module__, f"{forward.__qualname__}.entry"
    return vars(forward).setdefault("entry", entry)


def _starts_with(method: Callable[..., Any], arguments: tuple[str, ...]) -> bool:
    """Those that an older release lacks may be missing from the end."""
    stock = tuple(inspect.signature(method).parameters)[1:]
    return stock[: len(arguments)] == arguments[: len(stock)]


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or hasattr(module, "get_base_layer")


def _skipped(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: part for name, part in module.named_children() if not _is_linear(part) and name != "processor"
    }


def _is_like(module: nn.Module, twin: nn.Module) -> bool:
    """Anything may stand where the twin has a linear layer."""
    theirs = _skipped(twin)
    ours = {
        name: part for name, part in _skipped(module).items() if name in theirs or name not in twin._modules
    }
    return (
        type(module) is type(twin)
        and all(getattr(module, name, None) == getattr(twin, name, None) for name in _SETTINGS)
        and ours.keys() == theirs.keys()
        and all(_is_like(part, theirs[name]) for name, part in ours.items())
    )


def _parts(twin: nn.Module) -> tuple[Part, ...]:
    return tuple(
        Part(name, type(part), type(part.processor) if hasattr(part, "processor") else None, _parts(part))
        for name, part in _skipped(twin).items()
    )


def _owners(module: nn.Module, parts: Sequence[Part]) -> Iterator[nn.Module]:
    """The skipped modules that have parameters of their own, which are norms."""
    for part in parts:
        child = module.get_submodule(part.name)
        yield from [child] if list(child.parameters(recurse=False)) else _owners(child, part.parts)


def _lend(norm: Any, x: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    """Called with None, it gives copies of its parameters while offloading has them in."""
    if x is None:
        return tuple(None if t is None else t.clone() for t in (norm.weight, getattr(norm, "bias", None)))
    return stock_forward(norm, x, *args, **kwargs)


def parameters_of(norm: Any) -> tuple[Tensor | None, Tensor | None]:
    """A norm's weight and bias."""
    if hasattr(vars(norm).get("forward"), "__wrapped__") and runs(norm, _lend):
        return norm(None)
    own = norm._parameters
    return own.get("weight"), own.get("bias")


def _only_moves_inputs(module: nn.Module) -> bool:
    """accelerate puts such a hook on every module above an offloaded weight."""
    hook = vars(module).get("_hf_hook")
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not module._parameters
        and "_diffusers_hook" not in vars(module)
    )


def _are_intact(module: nn.Module, parts: tuple[Part, ...]) -> bool:
    for name, kind, processor, inner in parts:
        part: Any = module._modules.get(name)
        replaced = type(part) is not kind
        if replaced or is_watched(part):
            return False
        if (
            "forward" in vars(part)
            and has_foreign_forward(part)
            and not (runs(part, _lend) or _only_moves_inputs(part))
        ):
            return False
        if processor is not None:
            found = part.processor
            if type(found) is not processor or getattr(found, "_parallel_config", None) is not None:
                return False
            if getattr(found, "_attention_backend", None) not in (None, "native"):
                return False
        if inner and not _are_intact(part, inner):
            return False
    return True


def _attention_is_pytorchs() -> bool:
    return (
        functional.scaled_dot_product_attention is torch_private.native_attention
        and _AttentionBackendRegistry._active_backend == "native"
        and not torch_private.under_function_mode()
    )


def _fused(block: nn.Module, wiring: Wiring, router: Router | None, /, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else kwargs.get(wiring.arguments[0])
    if (
        len(args) <= len(wiring.arguments)
        and all(name in wiring.arguments for name in kwargs)
        and isinstance(first, Tensor)
        and first.ndim == 3
        and not (first.is_meta or (first.requires_grad and torch.is_grad_enabled()))
        and not (wiring.drops and block.training)
        and _attention_is_pytorchs()
        and _are_intact(block, wiring.parts)
    ):
        out = wiring.forward(block, router, *args, **kwargs)
        if out is not None:
            return out
    return stock_forward(block, *args, **kwargs)
