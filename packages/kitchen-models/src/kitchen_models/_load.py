"""Loads a checkpoint, quantized or not, into a model."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kitchen_core._sdk import FLOATS
from kitchen_models import _peft
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.reader import Checkpoint
from kitchen_models._checkpoint.weight import QuantizedWeight
from kitchen_models._linear import QuantizedLinear, describe, set_float_weight, set_weight
from kitchen_models._quantize import (
    check_blocks_not_offloaded,
    check_model,
    count_owners,
    structural_obstacle,
)
from kitchen_models._report import Report, size_bytes

Entry = Tensor | QuantizedWeight
_STORAGE_PARTS = ("weight_scale", "input_scale", "comfy_quant")


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str] | None = None,
) -> Report:
    """Load a safetensors file, or shards, into the model. Quantized layers become `QuantizedLinear`.

    The file's keys, after `rename`, must be the model's, apart from a prefix. With `strict=False` some may be
    missing on either side. Tensors take the dtype and device of those they replace, with the CPU for "meta".
    """
    check_model("load", model)
    check_blocks_not_offloaded("load", "", model)
    with Checkpoint(path) as checkpoint:
        keys: dict[str, str] = {}
        for key in checkpoint:
            name = rename(key) if rename else key
            if keys.setdefault(name, key) != key:
                raise CheckpointError(f"rename gives both {keys[name]} and {key} the name {name}")
        targets = targets_of(model)
        prefix = find_prefix(keys, targets)
        keys = {name.removeprefix(prefix): key for name, key in keys.items() if name.startswith(prefix)}
        check_fit(path, {name: checkpoint.shape(key) for name, key in keys.items()}, targets, strict)
        del targets
        return assign(model, keys, lambda name: checkpoint[keys[name]])


def targets_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict as a `Checkpoint` shows it, with one entry for a quantized weight."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    for name, module in model.named_modules(remove_duplicate=False):
        for part in _STORAGE_PARTS if isinstance(module, QuantizedLinear) else ():
            state.pop(f"{name}.{part}".lstrip("."), None)
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def find_prefix(keys: Iterable[str], names: Collection[str]) -> str:
    """The prefix under which most of the names are found, and the shortest of those."""
    votes = Counter({"": 0})
    for key in keys:
        starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in names)
    best = sorted((prefix for prefix, count in votes.items() if count == max(votes.values())), key=len)
    if best[0] and len(best) > 1:
        raise CheckpointError(f"the model fits under both {best[0]!r} and {best[1]!r}")
    return best[0]


def check_fit(
    path: object, shapes: Mapping[str, tuple[int, ...]], targets: Mapping[str, Tensor], strict: bool
) -> None:
    """Before anything is changed. Of tied weights, a file needs only one."""
    served = {targets[key] for key in shapes if key in targets}
    faults = {
        "has the wrong shape for": [
            f"{key} ({shape}, not {tuple(targets[key].shape)})"
            for key, shape in shapes.items()
            if key in targets and targets[key].shape != shape
        ],
        "lacks": [key for key, target in targets.items() if target not in served and (strict or not served)],
        "has no place in the model for": [
            key for key in shapes if strict and key not in targets and ".comfy_attention." not in f".{key}"
        ],
    }
    found = [f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise CheckpointError(f"{path} {'; it '.join(found)}")


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


@torch.no_grad()
def assign(
    model: nn.Module, keys: Iterable[str], read: Callable[[str], Entry], keep_float: Collection[str] = ()
) -> Report:
    """One entry at a time, so that each old tensor is freed as its successor arrives."""
    before = size_bytes([model])
    places: dict[int, list[tuple[str, nn.Module, str]]] = {}
    identities = {}
    for key, target in targets_of(model).items():
        name, _, part = key.rpartition(".")
        identities[key] = id(target)
        places.setdefault(id(target), []).append((name, model.get_submodule(name), part))
    owners = count_owners(model)
    obstacles = {module: structural_obstacle(module, owners) for module in model.modules()}
    del owners
    changed, kept = {}, {}
    for key in keys:
        if not (tied := places.pop(identities.get(key, 0), None)):
            continue
        name, module, part = tied[0]
        old, entry = getattr(module, part), read(key)
        device = torch.device("cpu") if old.is_meta else old.device
        dtype = module.compute_dtype if isinstance(module, QuantizedLinear) else old.dtype
        if isinstance(entry, QuantizedWeight):
            reason = "outside the repeated blocks" if name in keep_float else obstacles[module]
            if reason is None and dtype in FLOATS:
                assert isinstance(module, nn.Linear)
                set_weight(module, _moved(entry, device), dtype)
                changed[name] = describe(entry)
                continue
            kept[name] = f"dequantized: {reason or f'its dtype is {dtype}'}"
            entry = entry.dequantize(dtype if dtype in FLOATS else torch.float32)
        value = entry.to(device, dtype)
        if isinstance(module, QuantizedLinear) and part == "weight":
            set_float_weight(module, value)
            continue
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, old.requires_grad)
        for _, owner, attribute in tied:
            setattr(owner, attribute, value)
    _peft.guard_present_adapters(model, QuantizedLinear)
    return Report(changed, kept, before, size_bytes([model]))


def _moved(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    input_scale = None if weight.input_scale is None else weight.input_scale.to(device)
    return replace(
        weight, codes=weight.codes.to(device), scale=weight.scale.to(device), input_scale=input_scale
    )
