"""Loads a checkpoint, quantized or not, into a model."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kitchen_core._sdk import FLOATS, checks
from kitchen_models._checkpoint.companions import ACTIVATION_SCALES
from kitchen_models._checkpoint.descriptors import WEIGHT_SCALES, split_key
from kitchen_models._checkpoint.policy import uncompiled
from kitchen_models._checkpoint.reader import Checkpoint, as_shaped, shape_for
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight, format_of, moved
from kitchen_models._formats.values import fault, limit_of
from kitchen_models._linear import QuantizedLinear, how_it_runs, set_float_weight, set_weight, storage_parts
from kitchen_models._projections import adapt_fusing
from kitchen_models._quantize import (
    WAITING_BYTES,
    check_blocks_not_offloaded,
    check_model,
    count_owners,
    structural_obstacle,
)
from kitchen_models._readers import Readers
from kitchen_models._report import Report, size_bytes

Entry = Tensor | QuantizedWeight
# ComfyUI stores a text encoder's tokenizer as a tensor of bytes.
_TOKENIZERS = ("spiece_model", "tekken_model", "tokenizer_json")


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str] | None = None,
    recode: bool = False,
) -> Report:
    """Load a safetensors or GGUF file, or shards, into the model. Quantized layers become `QuantizedLinear`.

    The file's keys, after `rename`, must be the model's, apart from a prefix. With `strict=False` some may be
    missing on either side. Tensors take the dtype and device of those they replace, with the CPU for "meta".
    Names, shapes and values are all checked before anything changes. `recode` is as for `optimize`.
    """
    check_model("load", model)
    checks.one_of("load", "recode", recode, (False, True))
    if rename is not None and not callable(rename):
        checks.refuse("load", "rename", f"of type {type(rename).__name__}", "a function from key to key")
    check_blocks_not_offloaded("load", "", model)
    with Checkpoint(path) as checkpoint:
        keys: dict[str, str] = {}
        for key in checkpoint:
            name = rename(key) if rename else key
            if not isinstance(name, str):
                checks.refuse("load", f"rename({key!r})", repr(name), "a string")
            if keys.setdefault(name := uncompiled(name), key) != key:
                cause = "rename gives" if rename else "dropping _orig_mod gives"
                raise CheckpointError(f"{cause} both {keys[name]} and {key} the name {name}")
        targets = targets_of(model)
        prefix = find_prefix(keys, targets)
        keys = {name.removeprefix(prefix): key for name, key in keys.items() if name.startswith(prefix)}
        shapes = {
            name: shape_for(checkpoint, key, targets[name].shape)
            if name in targets
            else checkpoint.shape(key)
            for name, key in keys.items()
        }
        missing, unused = check_fit(path, shapes, targets, strict)
        del targets
        report = assign(
            model, keys, lambda name: as_shaped(checkpoint, checkpoint[keys[name]], shapes[name]), (), recode
        )
    empty = [uncompiled(key) for key, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta]
    if empty:
        warnings.warn(f"load: the file has no values for {_some(empty)}, on the meta device", stacklevel=2)
    return replace(
        report,
        missing=dict.fromkeys(missing, "not in the file: as it was")
        | dict.fromkeys(empty, "not in the file: on the meta device, with no values"),
        unused=dict.fromkeys(unused, "in the file, with no place in the model"),
    )


def targets_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict as a `Checkpoint` shows it, with one entry for a quantized weight."""
    return {uncompiled(key): value for key, value in _state_of(model).items()}


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            for part in storage_parts(module):
                state.pop(f"{name}.{part}".lstrip("."), None)
            if module.logical_shape:
                stand_in = torch.empty(module.logical_shape, device="meta")
                state[f"{name}.weight".lstrip(".")] = stand_in
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def find_prefix(keys: Iterable[str], names: Collection[str]) -> str:
    """The prefix under which most of the names are found, and the shortest of those."""
    votes = Counter({"": 0})
    for key in keys:
        starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in names)
    most = max(votes.values())
    best = sorted((prefix for prefix, count in votes.items() if count == most), key=len)
    if best[0] and len(best) > 1:
        raise CheckpointError(f"the model fits under both {best[0]!r} and {best[1]!r}")
    return best[0]


def is_marker(key: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor that a model has no place for can be left out without loss.

    A weight's scale gets here only if its weight is not in the file.
    """
    part = split_key(key)[1]
    return (
        0 in shape
        or (part.startswith("__") and part.endswith("__"))
        or ".comfy_attention." in f".{key}"
        or part in (*_TOKENIZERS, *WEIGHT_SCALES)
        or (part in ACTIVATION_SCALES and set(shape) <= {1})
    )


def check_fit(
    path: object, shapes: Mapping[str, tuple[int, ...]], targets: Mapping[str, Tensor], strict: bool
) -> tuple[list[str], list[str]]:
    """The keys that the file lacks, and those that it has to spare. Of tied weights, it needs only one."""
    served = {targets[key] for key in shapes if key in targets}
    missing = [key for key, target in targets.items() if target not in served]
    unused = [key for key, shape in shapes.items() if key not in targets and not is_marker(key, shape)]
    faults = {
        "has the wrong shape for": [
            f"{key} ({shape}, not {tuple(targets[key].shape)})"
            for key, shape in shapes.items()
            if key in targets and targets[key].shape != shape
        ],
        "lacks": missing if strict or not served else [],
        "has no place in the model for": unused if strict else [],
    }
    found = [f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise CheckpointError(f"{path} {'; it '.join(found)}")
    return missing, unused


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


class _Place(NamedTuple):
    name: str
    module: nn.Module
    part: str

    @property
    def dtype(self) -> torch.dtype:
        module = self.module
        return (
            module.compute_dtype if isinstance(module, QuantizedLinear) else getattr(module, self.part).dtype
        )


@torch.no_grad()
def assign(
    model: nn.Module,
    keys: Iterable[str],
    read: Callable[[str], Entry],
    keep_float: Collection[str] = (),
    recode: bool = False,
) -> Report:
    """Checks every entry, and then sets one at a time, so that old tensors are freed as new ones come.

    So most of a large file is read twice. An entry for a buffer or a meta tensor is read once.
    """
    before = size_bytes([model])
    places, kept = _places(model, keys), {}
    owners, readers = count_owners(model), Readers(model)
    waiting: dict[str, Entry] = {}
    room = WAITING_BYTES
    for key, (place, *_) in places.items():
        entry, old = read(key), getattr(place.module, place.part)
        _check_values(key, entry, place.dtype, is_buffer=not isinstance(old, nn.Parameter))
        if isinstance(entry, QuantizedWeight):
            reason = structural_obstacle(place.module, owners)
            reason = reason or readers.obstacle(place.module, format_of(entry))
            reason = "outside the repeated blocks" if place.name in keep_float else reason
            if reason or place.dtype not in FLOATS:
                kept[place.name] = f"dequantized: {reason or f'its dtype is {place.dtype}'}"
        if old.is_meta or not isinstance(old, nn.Parameter):
            waiting[key] = entry
        elif (size := (entry if isinstance(entry, Tensor) else entry.codes).nbytes) <= room:
            waiting[key], room = entry, room - size
        del entry, old
    del owners, readers
    changed = {}
    try:
        for key, tied in places.items():
            entry, first = waiting.pop(key) if key in waiting else read(key), tied[0]
            if isinstance(entry, QuantizedWeight) and first.name not in kept:
                assert isinstance(first.module, nn.Linear)
                entry = replace(entry, recode=recode and format_of(entry).recodes)
                set_weight(first.module, moved(entry, _device_of(first)), first.dtype)
                changed[first.name] = how_it_runs(entry)
            else:
                _set_floats(tied, entry)
    finally:
        adapt_fusing(model)
    return Report(changed, kept, before, size_bytes([model]))


def _places(model: nn.Module, keys: Iterable[str]) -> dict[str, list[_Place]]:
    """Where each key's tensor goes: to several places if it is tied, and then under its first key alone."""
    state = _state_of(model)
    tied: dict[Tensor, list[_Place]] = {}
    for key, target in state.items():
        name, part = split_key(key)
        tied.setdefault(target, []).append(_Place(name, model.get_submodule(name), part))
    targets = {uncompiled(key): target for key, target in state.items()}
    return {key: places for key in keys if key in targets and (places := tied.pop(targets[key], None))}


def _check_values(key: str, entry: Entry, dtype: torch.dtype, is_buffer: bool) -> None:
    if isinstance(entry, Tensor) and not entry.is_floating_point():
        if not is_buffer and dtype.is_floating_point:
            raise CheckpointError(f"{key} is {entry.dtype} in the file, and {dtype} in the model")
    elif dtype.is_floating_point and (found := fault(entry, limit_of(dtype), is_buffer=is_buffer)):
        if found in ("a NaN", "an infinity"):
            raise CheckpointError(f"{key} holds {found}")
        raise CheckpointError(f"{key} holds {found}, which overflows the model's {dtype}. Use a wider dtype")


def _device_of(place: _Place) -> torch.device:
    old = getattr(place.module, place.part)
    return torch.device("cpu") if old.is_meta else old.device


def _set_floats(tied: list[_Place], entry: Entry) -> None:
    first = tied[0]
    old, dtype = getattr(first.module, first.part), first.dtype
    if isinstance(entry, QuantizedWeight):
        entry = entry.dequantize(dtype if dtype in FLOATS else torch.float32)
    value = entry.to(_device_of(first), dtype)
    if isinstance(first.module, QuantizedLinear) and first.part == "weight":
        set_float_weight(first.module, value)
        return
    if isinstance(old, nn.Parameter):
        value = nn.Parameter(value, old.requires_grad)
    for place in tied:
        setattr(place.module, place.part, value)
