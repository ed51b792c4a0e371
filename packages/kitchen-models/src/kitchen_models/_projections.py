"""Lets diffusers fuse Q, K and V when they are quantized. Its own method would join codes and drop scales."""

from functools import partial
from typing import Any

from torch import nn

from kitchen_models._formats import concatenate
from kitchen_models._linear import QuantizedLinear, set_weight, weight_of

_METHOD = "fuse_projections"
_SOURCES = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def adapt_fusing(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), _METHOD) and _quantized_parts(module):
            vars(module)[_METHOD] = partial(_fuse, module)


def forget_fusing(module: nn.Module) -> None:
    if getattr(vars(module).get(_METHOD), "func", None) is _fuse:
        del vars(module)[_METHOD]


def _quantized_parts(attention: nn.Module) -> dict[str, QuantizedLinear]:
    """Those under an adapter too."""
    parts = {name: getattr(part, "base_layer", part) for name, part in attention.named_children()}
    return {name: part for name, part in parts.items() if isinstance(part, QuantizedLinear)}


def _fuse(attention: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """The stock method meets float weights. What it makes of like-quantized layers then gets their codes."""
    parts, before = _quantized_parts(attention), set(attention.children())
    codes = {layer: layer.weight for layer in parts.values()}
    try:
        for layer in codes:
            layer.weight = nn.Parameter(layer.dequantize(), requires_grad=False)
        getattr(type(attention), _METHOD)(attention, *args, **kwargs)
    finally:
        for layer, weight in codes.items():
            layer.weight = weight
    for name, sources in _SOURCES.items():
        fused = getattr(attention, name, None)
        if isinstance(fused, nn.Linear) and fused not in before and parts.keys() >= set(sources):
            joined = concatenate([weight_of(parts[source]) for source in sources])
            if joined:
                set_weight(fused, joined, fused.weight.dtype)
