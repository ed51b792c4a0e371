"""Keeps PEFT from merging an adapter into quantized codes.

Its safe merge rounds the update to the weight's dtype. For INT8 that is zero, so the adapter would vanish
without a word. PEFT has no hook for this, so its wrappers are marked as they take hold of a quantized layer.
"""

from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


def _unless_quantized(wrapper: Any, layer_type: type, method: str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(wrapper.get_base_layer(), layer_type):
        raise RuntimeError(
            f"PEFT cannot {method} an adapter on a {layer_type.__name__}. Leave it unmerged, "
            "or merge it into the float model before quantizing that."
        )
    return getattr(type(wrapper), method)(wrapper, *args, **kwargs)


def _mark(module: nn.Module, layer_type: type) -> None:
    if hasattr(type(module), "get_base_layer") and hasattr(type(module), "merge"):
        for method in ("merge", "unmerge"):
            vars(module)[method] = partial(_unless_quantized, module, layer_type, method)


def guard_present_adapters(model: nn.Module, layer_type: type) -> None:
    for module in model.modules():
        _mark(module, layer_type)


@cache
def guard_future_adapters(layer_type: type) -> None:
    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and isinstance(child, layer_type):
            _mark(parent, layer_type)

    register_module_module_registration_hook(on_registration)
