"""Quantizes a model's linear layers in place."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from kitchen_core._sdk import FLOATS, checks
from kitchen_models import _peft
from kitchen_models._checkpoint.policy import GROUP_SIZES, group_size_for, left_alone, matches
from kitchen_models._checkpoint.weight import QuantizedWeight, quantize_fp8, quantize_int8
from kitchen_models._linear import QuantizedLinear, describe, set_weight
from kitchen_models._report import Report, size_bytes

FORMATS = ("int8-convrot", "fp8")
Patterns = str | Iterable[str]


def quantize(
    model: nn.Module, to: str = "int8-convrot", *, include: Patterns = (), exclude: Patterns = ()
) -> Report:
    """Turn the model's `nn.Linear` layers into `QuantizedLinear`, in place and on their own device.

    `to` is "int8-convrot" or "fp8". Embedders, modulation and output layers stay as they are, by the rule of
    `kitchen convert`. `include` and `exclude` override it, with shell-style patterns of names.
    """
    check_model("quantize", model)
    checks.one_of("quantize", "to", to, FORMATS)
    before = size_bytes([model])
    chosen, kept = choose_layers("quantize", {"": model}, to, include, exclude)
    changed = convert_layers([model], chosen, to)
    return Report(changed, kept, before, size_bytes([model]))


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        checks.refuse(op, "model", f"of type {type(model).__name__}", "a torch.nn.Module")


def check_not_offloaded(op: str, name: str, module: nn.Module) -> None:
    """Offloading hooks hold on to a layer's old weights and its old `forward`."""
    if hasattr(module, "_hf_hook") or getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
        allowed = f"without them: call {op} before you enable offloading, caching or parallelism"
        checks.refuse(op, name or "the model", "under hooks of accelerate or diffusers", allowed)


def check_blocks_not_offloaded(op: str, prefix: str, model: nn.Module) -> None:
    """A hook on the model itself is harmless: it moves whatever the model holds."""
    for name, module in model.named_modules(prefix=prefix):
        if module is not model or isinstance(module, nn.Linear):
            check_not_offloaded(op, name, module)


def choose_layers(
    op: str, models: Mapping[str, nn.Module], to: str, include: Patterns, exclude: Patterns
) -> tuple[dict[str, nn.Linear], dict[str, str]]:
    """The layers to quantize, and the reason for each of the others. Every refusal is raised here."""
    include, exclude = ([value] if isinstance(value, str) else list(value) for value in (include, exclude))
    chosen, kept = {}, {}
    for prefix, model in models.items():
        check_blocks_not_offloaded(op, prefix, model)
        layers = {name: m for name, m in model.named_modules(prefix=prefix) if isinstance(m, nn.Linear)}
        reasons = left_alone(layers, include, exclude)
        owners = count_owners(model)
        for name, layer in layers.items():
            if reason := _obstacle(layer, owners, to) or reasons.get(name):
                kept[name] = reason
            elif layer.weight.is_meta:
                checks.refuse(op, name or "the model", "on the meta device", "loaded first")
            else:
                chosen[name] = layer
    for argument, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            if not (isinstance(pattern, str) and any(matches(name, pattern) for name in (*chosen, *kept))):
                checks.refuse(op, argument, repr(pattern), "a pattern that matches a linear layer's name")
    return chosen, kept


def count_owners(model: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))


def structural_obstacle(layer: nn.Module, owners: Counter[nn.Parameter]) -> str | None:
    """Why a module cannot be a QuantizedLinear."""
    if not isinstance(layer, nn.Linear) or type(layer) not in (nn.Linear, QuantizedLinear):
        return f"its class is {type(layer).__name__}"
    if not isinstance(layer.weight, nn.Parameter) or type(layer.weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if owners[layer.weight] > 1:
        return "its weight is shared"
    return None if layer.weight.numel() else "it is empty"


def _obstacle(layer: nn.Linear, owners: Counter[nn.Parameter], to: str) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return "already quantized"
    if obstacle := structural_obstacle(layer, owners):
        return obstacle
    if layer.weight.dtype not in FLOATS:
        return f"its weight is {layer.weight.dtype}"
    if to == "int8-convrot" and not group_size_for(layer.in_features):
        return f"K = {layer.in_features} is not a multiple of {GROUP_SIZES[-1]}"
    return None


def convert_layers(models: Iterable[nn.Module], layers: Mapping[str, nn.Linear], to: str) -> dict[str, str]:
    changed = {}
    for name, layer in layers.items():
        weight = _quantized(layer, to)
        set_weight(layer, weight, layer.weight.dtype)
        changed[name] = describe(weight)
    for model in models:
        _peft.guard_present_adapters(model, QuantizedLinear)
    return changed


@torch.no_grad()
def _quantized(layer: nn.Linear, to: str) -> QuantizedWeight:
    if to == "fp8":
        return quantize_fp8(layer.weight)
    group_size = group_size_for(layer.in_features)
    assert group_size
    return quantize_int8(layer.weight, group_size)
