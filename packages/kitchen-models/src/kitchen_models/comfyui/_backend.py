"""Puts Kitchen's kernels behind the functions of the comfy-kitchen package."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import public_functions
from kitchen_models.comfyui import _tally
from kitchen_models.comfyui._hooking import Site, find
from kitchen_models.comfyui._offer import declines, offer

NAME = "kitchen"
_PRODUCTS = ("int8_linear", "w4a8_int8_linear", "convrot_w4a4_linear", "gemv_awq_w4a16", "fp16_linear")


def _ours(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The tally learns in this way which of ComfyUI's linear layers came here."""

    @functools.wraps(function)
    def product(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _tally.Peer.products += 1
        return function(*args, **kwargs)

    return product if name in _PRODUCTS or name.startswith("scaled_mm") else function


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


def register(site: Site) -> None:
    """Become the first backend in the registry, for the functions that are served."""
    peer, served, rules = site.peer, site.served, find("comfy_kitchen.constraints")
    functions: dict[str, Callable[..., Any]] = {}
    for name in served:
        listed = public_functions[name]
        functions[name] = listed.for_peer
        functions |= {
            alias: functools.partial(listed.call, **given) for alias, given in listed.aliases.items()
        }

    def constraints(function: Callable[..., Any]) -> Any:
        def rule(kwargs: Mapping[str, Any]) -> Any:
            reason = _tally.Peer.last_refusal = declines(function, (), kwargs)
            result = rules.ValidationResult
            return result.fail("call", reason) if reason else result.ok()

        return rules.FunctionConstraints(call_rules=(rule,))

    def withdraw() -> None:
        peer.registry.register(NAME, SimpleNamespace(), {})
        peer.set_backend_priority(others())

    def others() -> list[str]:
        # The releases that ComfyUI pins have no public way to read it.
        return [name for name in peer.registry._priority if name != NAME]

    capabilities = {name: constraints(function) for name, function in functions.items()}
    for name in served:
        functions[name] = _ours(name, functions[name])
        if public_functions[name].peer_keeps_layout:
            functions[name] = _keeping_layout(functions[name])
    priority = [NAME, *others()]
    site.undo.callback(withdraw)
    peer.registry.register(NAME, SimpleNamespace(**functions), capabilities)
    peer.set_backend_priority(priority)


def _prefer(
    site: Site, name: str, owner: object, attribute: str, they_can: Callable[..., bool] | None = None
) -> None:
    if name not in site.served or not hasattr(owner, attribute):
        return
    ours, theirs, takes = _ours(name, getattr(ck, name)), getattr(owner, attribute), offer(name)

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        if site.is_enabled() and (takes(*args, **kwargs) or (they_can and not they_can(*args, **kwargs))):
            return ours(*args, **kwargs)
        return theirs(*args, **kwargs)

    site.replace(owner, attribute, either)


def intercept(site: Site) -> None:
    """Wrap the functions that never ask the registry. The older releases lack some of them."""
    peer, served = site.peer, site.served

    def also_available(name: str, attribute: str) -> None:
        if name not in served or not hasattr(peer, attribute):
            return
        ours, theirs = getattr(ck, attribute), getattr(peer, attribute)

        @functools.wraps(theirs)
        def either(*args: Any, **kwargs: Any) -> bool:
            return (site.is_enabled() and ours(*args, **kwargs)) or theirs(*args, **kwargs)

        site.replace(peer, attribute, either)

    # comfy-kitchen has no reference for attention. Where it has no kernel either, ours must serve.
    def they_have(attribute: str) -> Callable[..., bool]:
        is_available = getattr(peer, attribute, None)
        return lambda q, *_args, **_kwargs: bool(q.is_cuda and is_available and is_available(q.device))

    for name in ("fp16_linear", "mm_int8"):
        _prefer(site, name, peer, name)
    for name in ("int8_attention", "prequantize_int8_attention"):
        _prefer(site, name, peer, name, they_have("int8_attention_is_available"))
    for name in ("flash_attention_decode", "flash_attention_decode_gqa"):
        _prefer(site, name, peer, name, they_have(f"{name}_is_available"))
        also_available(name, f"{name}_is_available")
    also_available("int8_attention", "int8_attention_is_available")
    also_available("sol_attn", "sol_attn_is_available")
    if "prequantize_int8_attention" in served and hasattr(peer, "int8_attention_from_prequantized"):
        _intercept_consumer(site)
    if "sol_attn_chunked" in served and hasattr(peer, "sol_attn_chunked"):
        _intercept_chunked(site)


def intercept_fp8(site: Site) -> None:
    """The FP8 tensor's linear, mm and addmm all end in this private function.

    `register_layout_op` is public, but would discard comfy-kitchen's handlers, which a declined call needs.
    """
    find("comfy_kitchen.tensor.fp8:_fp8_scaled_mm")
    _prefer(site, "scaled_mm_v2", find("comfy_kitchen.tensor.fp8"), "_fp8_scaled_mm")


def _intercept_consumer(site: Site) -> None:
    theirs = site.peer.int8_attention_from_prequantized

    @functools.wraps(theirs)
    def either(quantized: Any) -> Tensor:
        # Each library packs its own way, so the one that quantized must finish.
        ours = isinstance(quantized, ck.PrequantizedInt8Attention)
        return ck.int8_attention_from_prequantized(quantized) if ours else theirs(quantized)

    site.replace(site.peer, "int8_attention_from_prequantized", either)


def _intercept_chunked(site: Site) -> None:
    theirs, signature = site.peer.sol_attn_chunked, inspect.signature(ck.sol_attn_chunked)

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        # A dry run would use up the chunks, so the device and the head size decide.
        try:
            given = signature.bind(*args, **kwargs).arguments
            device, head_dim = given["rope_freqs"].device, given["qk_norm_weights"][0].numel()
        except (TypeError, AttributeError, LookupError):
            return theirs(*args, **kwargs)
        ours = site.is_enabled() and ck.sol_attn_is_available(device, head_dim)
        return (ck.sol_attn_chunked if ours else theirs)(*args, **kwargs)

    site.replace(site.peer, "sol_attn_chunked", either)
