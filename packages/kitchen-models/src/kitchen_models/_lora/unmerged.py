"""Reads an unmerged LoRA as the low-rank term of its layer's GEMM."""

from typing import Any

import torch
from torch import Tensor, nn

from kitchen_models._linear import QuantizedLinear, is_watched

_LORA = "peft.tuners.lora.layer"


def _is_bare(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not is_watched(module)


def plain_adapters(wrapper: Any) -> list[tuple[Tensor, Tensor, float]] | None:
    """Each active adapter's (down, up, scaling). None unless PEFT's layer would only add those products."""
    if type(wrapper).__module__ != _LORA:
        return None
    parts = wrapper._modules
    base = parts["base_layer"]
    if type(base) is not QuantizedLinear or is_watched(base) or not _is_bare(wrapper):
        return None
    if wrapper.disable_adapters or wrapper.merged_adapters:
        return None if wrapper.disable_adapters and wrapper.merged_adapters else []
    found = []
    for name in wrapper.active_adapters:
        if name in parts["lora_A"]:
            down, up, dropout = parts["lora_A"][name], parts["lora_B"][name], parts["lora_dropout"][name]
            drops = dropout.training and type(dropout) is not nn.Identity
            if name in wrapper.lora_variant or drops or up.bias is not None:
                return None
            if not (_is_bare(down) and _is_bare(up)):
                return None
            found.append((down.weight, up.weight, wrapper.scaling[name]))
    return found


def low_rank(adapters: list[tuple[Tensor, Tensor, float]]) -> tuple[Tensor, Tensor] | None:
    if not adapters:
        return None
    ups = [(up if scaling == 1 else up * scaling).bfloat16() for _, up, scaling in adapters]
    if len(adapters) == 1:
        return adapters[0][0], ups[0]
    return torch.cat([down for down, _, _ in adapters]), torch.cat(ups, 1)
