"""Keeps PEFT from merging an adapter into quantized codes, and refuses before any other layer is merged.

Its safe merge rounds the update to the weight's dtype. For INT8 that is zero, so the adapter would vanish
without a word. PEFT has no hook for this, so its wrappers are marked as they take hold of a quantized layer.
"""

import inspect
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

# Of PEFT's layers, of its models, and of diffusers' models and pipelines.
_MERGES = ("merge", "merge_adapter", "merge_and_unload", "fuse_lora")
_UNMERGES = ("unmerge", "unmerge_adapter", "unfuse_lora")


def _is_wrapper(module: object) -> bool:
    return hasattr(type(module), "get_base_layer") and hasattr(type(module), "merge")


def _would_change(wrapper: Any, method: str, adapters: Iterable[str] | None) -> bool:
    if method in _UNMERGES:
        return bool(wrapper.merged_adapters)
    wanted = set(wrapper.active_adapters if adapters is None else adapters) - set(wrapper.merged_adapters)
    return any(name in getattr(wrapper, part) for part in wrapper.adapter_layer_names for name in wanted)


def _unless_quantized(owner: Any, layer_type: type, method: str, /, *args: Any, **kwargs: Any) -> Any:
    stock = getattr(type(owner), method)
    call = inspect.signature(stock).bind(owner, *args, **kwargs)
    call.apply_defaults()
    models = {name: getattr(owner, name, None) for name in call.arguments.get("components") or ()}
    for prefix, model in (models or {"": owner}).items():
        for name, module in model.named_modules(prefix=prefix) if isinstance(model, nn.Module) else ():
            if (
                _is_wrapper(module)
                and isinstance(module.get_base_layer(), layer_type)
                and _would_change(module, method, call.arguments.get("adapter_names"))
            ):
                verb = "unmerge" if method in _UNMERGES else "merge"
                raise RuntimeError(
                    f"PEFT cannot {verb} an adapter on {name or 'this layer'}, a {layer_type.__name__} of "
                    f"Kitchen's, so nothing was changed. Leave it as it is, or {verb} it before quantizing."
                )
    return stock(owner, *args, **kwargs)


def guard(owner: object, layer_type: type) -> None:
    """One of PEFT's layers or models, or one of diffusers' models or pipelines."""
    for method in (*_MERGES, *_UNMERGES):
        if hasattr(type(owner), method) and (method not in ("merge", "unmerge") or _is_wrapper(owner)):
            guarded = vars(owner)[method] = partial(_unless_quantized, owner, layer_type, method)
            # diffusers reads the signature.
            vars(guarded)["__wrapped__"] = getattr(type(owner), method)


def guard_present_adapters(model: nn.Module, layer_type: type) -> None:
    for module in model.modules():
        guard(module, layer_type)


@cache
def guard_future_adapters(layer_type: type) -> None:
    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        wraps = name == "base_layer" or (name == "model" and hasattr(type(parent), "merge_and_unload"))
        if wraps and child is not None and any(isinstance(module, layer_type) for module in child.modules()):
            guard(parent, layer_type)

    register_module_module_registration_hook(on_registration)
