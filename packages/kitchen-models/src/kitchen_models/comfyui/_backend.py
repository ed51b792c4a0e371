"""Puts Kitchen's kernels behind the functions of the comfy-kitchen package."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import public_functions
from kitchen_models.comfyui._offer import declines, offer

NAME = "kitchen"


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _keeping_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)

    def like(given: object, result: Tensor) -> Tensor:
        if not isinstance(given, Tensor) or given.is_contiguous() or given.shape != result.shape:
            return result
        promised = torch.empty_like(given, device="meta").stride()
        if promised == result.stride():
            return result
        return result.new_empty_strided(result.shape, promised).copy_(result)

    def run(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        inputs = [*args, *(kwargs.get(name) for name in names[len(args) : 2])]
        return tuple(map(like, inputs, results)) if isinstance(results, tuple) else like(inputs[0], results)

    return run


def register(undo: ExitStack, peer: Any, served: Collection[str]) -> None:
    """Become the first backend in the registry, for the functions in `served`."""
    functions: dict[str, Callable[..., Any]] = {}
    for name in served:
        listed = public_functions[name]
        functions[name] = listed.for_peer
        functions |= {
            alias: functools.partial(listed.call, **given) for alias, given in listed.aliases.items()
        }

    def constraints(function: Callable[..., Any]) -> Any:
        def rule(kwargs: Mapping[str, Any]) -> Any:
            reason = declines(function, (), kwargs)
            result = peer.constraints.ValidationResult
            return result.fail("call", reason) if reason else result.ok()

        return peer.constraints.FunctionConstraints(call_rules=(rule,))

    def withdraw() -> None:
        peer.registry.register(NAME, SimpleNamespace(), {})
        peer.set_backend_priority(others())

    def others() -> list[str]:
        # The releases that ComfyUI pins have no public way to read it.
        return [name for name in peer.registry._priority if name != NAME]

    capabilities = {name: constraints(function) for name, function in functions.items()}
    for name in served:
        if public_functions[name].peer_keeps_layout:
            functions[name] = _keeping_layout(functions[name])
    priority = [NAME, *others()]
    undo.callback(withdraw)
    peer.registry.register(NAME, SimpleNamespace(**functions), capabilities)
    peer.set_backend_priority(priority)


def is_enabled(peer: Any) -> bool:
    """comfy-kitchen's own `disable_backend` governs the calls that miss its registry too."""
    return peer.registry.is_available(NAME)


def intercept(undo: ExitStack, peer: Any, served: Collection[str]) -> None:
    """Wrap the functions that never ask the registry."""

    def prefer(name: str, owner: object, attribute: str, they_can: Callable[..., bool] | None = None) -> None:
        if name not in served or not hasattr(owner, attribute):
            return
        ours, theirs, takes = getattr(ck, name), getattr(owner, attribute), offer(name)

        @functools.wraps(theirs)
        def either(*args: Any, **kwargs: Any) -> Any:
            if is_enabled(peer) and (takes(*args, **kwargs) or (they_can and not they_can(*args, **kwargs))):
                return ours(*args, **kwargs)
            return theirs(*args, **kwargs)

        replace(undo, owner, attribute, either)

    def also_available(name: str, attribute: str) -> None:
        if name not in served or not hasattr(peer, attribute):
            return
        ours, theirs = getattr(ck, attribute), getattr(peer, attribute)

        @functools.wraps(theirs)
        def either(*args: Any, **kwargs: Any) -> bool:
            return (is_enabled(peer) and ours(*args, **kwargs)) or theirs(*args, **kwargs)

        replace(undo, peer, attribute, either)

    # comfy-kitchen has no reference for attention. Where it has no kernel either, ours must serve.
    their_attention = getattr(peer, "int8_attention_is_available", None)

    def they_attend(q: Tensor, *_args: Any, **_kwargs: Any) -> bool:
        return bool(q.is_cuda and their_attention and their_attention(q.device))

    for name in ("fp16_linear", "mm_int8"):
        prefer(name, peer, name)
    for name in ("int8_attention", "prequantize_int8_attention"):
        prefer(name, peer, name, they_attend)
    also_available("int8_attention", "int8_attention_is_available")
    also_available("sol_attn", "sol_attn_is_available")
    if "prequantize_int8_attention" in served and hasattr(peer, "int8_attention_from_prequantized"):
        _intercept_consumer(undo, peer)
    if "sol_attn_chunked" in served and hasattr(peer, "sol_attn_chunked"):
        _intercept_chunked(undo, peer)
    # The FP8 tensor's linear, mm and addmm all end in this private function. `register_layout_op` is public,
    # but it would discard comfy-kitchen's own handlers, which a declined call needs.
    prefer("scaled_mm_v2", peer.tensor.fp8, "_fp8_scaled_mm")


def _intercept_consumer(undo: ExitStack, peer: Any) -> None:
    theirs = peer.int8_attention_from_prequantized

    @functools.wraps(theirs)
    def either(quantized: Any) -> Tensor:
        # Each library packs its own way, so the one that quantized must finish.
        ours = isinstance(quantized, ck.PrequantizedInt8Attention)
        return ck.int8_attention_from_prequantized(quantized) if ours else theirs(quantized)

    replace(undo, peer, "int8_attention_from_prequantized", either)


def _intercept_chunked(undo: ExitStack, peer: Any) -> None:
    theirs, signature = peer.sol_attn_chunked, inspect.signature(ck.sol_attn_chunked)

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        # A dry run would use up the chunks, so the device and the head size decide.
        try:
            given = signature.bind(*args, **kwargs).arguments
            device, head_dim = given["rope_freqs"].device, given["qk_norm_weights"][0].numel()
        except (TypeError, AttributeError, LookupError):
            return theirs(*args, **kwargs)
        ours = is_enabled(peer) and ck.sol_attn_is_available(device, head_dim)
        return (ck.sol_attn_chunked if ours else theirs)(*args, **kwargs)

    replace(undo, peer, "sol_attn_chunked", either)
