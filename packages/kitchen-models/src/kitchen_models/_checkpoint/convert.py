"""Converts a checkpoint's linear layers to another format, one tensor at a time."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from kitchen_core._sdk import FLOATS, checks
from kitchen_models._allocation import Option
from kitchen_models._checkpoint import companions, fitting, policy, writer
from kitchen_models._checkpoint.descriptors import Layer, split_key, survey
from kitchen_models._checkpoint.destination import Destination
from kitchen_models._checkpoint.reader import Contents
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import TARGETS, Format, QuantizedWeight, format_of, pick_rows
from kitchen_models._formats.values import QUANTIZABLE, fault, row_runs

Entry = Tensor | QuantizedWeight
# By key, for the layers that change. None is bf16.
Formats = dict[str, Format | None]
_OP = "convert_checkpoint"
# Of the old file's bytes. Hashes of other things, such as a base model or a data set, stay true.
_HASH = re.compile(r"modelspec\.hash_\w+|sshs_(model|legacy)_hash|(model_)?(hash|sha256|checksum)", re.I)
# Another converter's notes, which would be false of a file without INT8 layers.
_INT8_METADATA = ("int8_quantized", "int8_model_type")


@dataclass(frozen=True)
class ConvertedLayer:
    """What `convert_checkpoint` did with one layer."""

    name: str
    shape: tuple[int, ...]
    # The formats, as `kitchen inspect` names them.
    before: str
    after: str
    # ||new - old|| / ||old|| over the weight, or None where it was left alone.
    error: float | None
    # Why it was left alone.
    reason: str | None


def targets() -> tuple[str, ...]:
    return (*TARGETS, "bf16")


def convert_checkpoint(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    to: str = "int8-convrot",
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    progress: bool = False,
    overwrite: bool = False,
    fit: int | str | None = None,
) -> list[ConvertedLayer]:
    """Write `source` (a file, or shards) as the one file `target`, with its linear layers in another format.

    `to` is a format, such as "int8-convrot", "w4a8" or "bf16". In its place, `fit` is a size such as "11GiB",
    within which each layer gets the bits that give the least error. Sensitive layers are left alone unless a
    shell-style pattern in `include` matches them; those that match `exclude` always are. `target` is written
    whole, or not at all. If it exists it is refused, unless `overwrite` is given; a source file always is.
    """
    checks.one_of(_OP, "to", to, targets())
    checks.one_of(_OP, "overwrite", overwrite, (True, False))
    include, exclude = policy.patterns(_OP, "include", include), policy.patterns(_OP, "exclude", exclude)
    format, size = TARGETS.get(to), None if fit is None else fitting.size_of(_OP, fit)
    if size is not None and to != "int8-convrot":
        checks.refuse(_OP, "to", repr(to), "left out when fit is given")
    with Contents(source) as contents, torch.no_grad(), torch.device("cpu"):
        contents.require_readable()
        destination = Destination(Path(target), overwrite, contents.container.belongings())
        before = {key: contents.outline(key) for key in contents.entries}
        reasons = _choose(contents.entries, before, format, include, exclude, size is not None)
        for key in [key for key, reason in reasons.items() if reason is None]:
            if _looks_padded(contents, key, before[key], include):
                reasons[key] = "it looks padded, and only its model has its true shape"
        changed: Formats = {key: format for key, reason in reasons.items() if reason is None}
        # Left alone, they would be in a layout that only Kitchen reads.
        widened: Formats = {key: None for key, old in before.items() if not _is_comfy_layout(old)}
        if size is not None:
            changed = _fitted(contents, before, list(changed), widened, size, progress)
            reasons = {
                key: why or (None if key in changed else "it fits as it is") for key, why in reasons.items()
            }
        changed = widened | changed
        reasons |= dict.fromkeys(widened)
        after = _outlines(before, changed)
        layout = _layout(after)
        errors: dict[str, float] = {}
        total = sum(contents.container.tensors[key].nbytes for key in after)
        with tqdm(total=total, unit="B", unit_scale=True, disable=not progress, leave=False) as bar:

            def tensors() -> Iterator[tuple[str, Tensor]]:
                for key in after:
                    value = contents.read(key)
                    if key in changed:
                        value, errors[key] = _convert(key, value, changed[key])
                    elif not any(policy.matches(key.removesuffix(".weight"), pattern) for pattern in exclude):
                        _check(key, fault(value, is_buffer=split_key(key)[1] not in ("weight", "bias")))
                    yield from writer.flatten(key, value).items()
                    del value
                    bar.update(contents.container.tensors[key].nbytes)

            writer.write(destination, layout, tensors(), _still_true(contents.container.metadata, after))
    return [
        ConvertedLayer(
            key.removesuffix(".weight"),
            tuple(before[key].shape),
            label_of(before[key]),
            label_of(after[key]),
            errors.get(key),
            reasons[key],
        )
        for key in sorted(reasons, key=policy.natural_order)
    ]


def _looks_padded(contents: Contents, key: str, outline: Entry, include: Sequence[str]) -> bool:
    if isinstance(outline, Tensor) or format_of(outline).padding == 1:
        return False
    if any(policy.matches(key.removesuffix(".weight"), pattern) for pattern in include):
        return False
    weight = contents.read(key)
    assert isinstance(weight, QuantizedWeight)
    return format_of(weight).looks_padded(weight)


def _is_comfy_layout(entry: Entry) -> bool:
    return isinstance(entry, Tensor) or format_of(entry).is_comfy_layout


def _outlines(before: Mapping[str, Entry], changed: Mapping[str, Format | None]) -> dict[str, Entry]:
    return {
        key: _outline(outline, changed[key]) if key in changed else outline
        for key, outline in before.items()
        if not _is_stray(key, changed)
    }


def _fitted(
    contents: Contents,
    before: Mapping[str, Entry],
    keys: list[str],
    widened: Formats,
    size: int,
    progress: bool,
) -> Formats:
    def file_size(changed: Formats) -> int:
        after = _outlines(before, widened | changed)
        return writer.size_of(_layout(after), _still_true(contents.container.metadata, after))

    def choices(key: str) -> list[Option]:
        old = contents.read(key)
        _check(key, fault(old, QUANTIZABLE))
        kept = _outline(old, None) if key in widened else old
        return fitting.choices(old.dequantize() if isinstance(old, QuantizedWeight) else old, kept)

    if file_size({}) <= size:
        return {}
    smallest = file_size({key: fitting.smallest(tuple(before[key].shape)) for key in keys})
    if size < smallest:
        raise CheckpointError(
            f"{contents.container.path} cannot be made to fit {size} bytes: it needs {smallest}"
        )
    table = {key: choices(key) for key in tqdm(keys, "measuring", disable=not progress, leave=False)}
    return fitting.choose(table, file_size, size)


def _layout(outlines: Mapping[str, Entry]) -> dict[str, TensorInfo]:
    """Of the new file. A tensor that meant nothing beside a float weight may be in doubt beside a scale."""
    stored = {
        name: t for key, outline in outlines.items() for name, t in writer.flatten(key, outline).items()
    }
    layout = {name: writer.info_of(tensor) for name, tensor in stored.items()}
    for name, cause in survey(layout, stored.__getitem__, ()).refused.items():
        raise CheckpointError(f"exclude layer {name}, which would not read back once converted: {cause}")
    return layout


def label_of(value: Entry) -> str:
    if isinstance(value, Tensor):
        return str(value.dtype).removeprefix("torch.")
    return format_of(value).label(value) + " (full precision)" * value.full_precision


def _still_true(metadata: Mapping[str, str], entries: Mapping[str, Entry]) -> dict[str, str]:
    has_int8 = any(isinstance(v, QuantizedWeight) and format_of(v).name == "int8" for v in entries.values())
    stale = () if has_int8 else _INT8_METADATA
    return {name: text for name, text in metadata.items() if name not in stale and not _HASH.fullmatch(name)}


def _is_stray(key: str, changed: Mapping[str, Format | None]) -> bool:
    """An input scale beside a float weight. Nothing says which format it was measured for."""
    part = split_key(key)[1]
    return part in companions.INPUT_SCALES and changed.get(f"{key.removesuffix(part)}weight") is not None


def _choose(
    entries: Mapping[str, TensorInfo | Layer],
    outlines: Mapping[str, Entry],
    format: Format | None,
    include: Sequence[str],
    exclude: Sequence[str],
    fits: bool,
) -> dict[str, str | None]:
    """For each key that could be converted, the reason to leave it alone or None. No format means bf16."""
    layers, strangers, coded = {}, {}, set()
    for key, entry in entries.items():
        stem, part = split_key(key)
        if isinstance(entry, Layer):
            layers[key] = stem
            coded.add(key)
            continue
        if format is None and companions.is_fp8(entry.dtype):
            layers[key] = key.removesuffix(".weight")
            coded.add(key)
        elif part == "weight" and len(entry.shape) == 2 and entry.dtype.is_floating_point:
            layers[key] = stem
        if companions.looks_quantizing(part) and not companions.is_activation_scale(part, entry):
            strangers[stem] = part
    for option, patterns, names in (("include", include, layers.values()), ("exclude", exclude, entries)):
        for pattern in patterns:
            if not any(policy.matches(name.removesuffix(".weight"), pattern) for name in names):
                example = f", such as {next(iter(layers.values()))}" if layers else ""
                raise CheckpointError(f"the {option} pattern {pattern!r} matches no linear layer{example}")
    alone = policy.left_alone(
        list(layers.values()), include, exclude, waived=policy.MODULATION if fits else None
    )
    reasons: dict[str, str | None] = {}
    for key, name in layers.items():
        reason = alone.get(name)
        if format is None and key in coded:
            reasons[key] = reason if reason == policy.EXCLUDED else None
        elif format and name in strangers:
            reasons[key] = reason or f"it has a {strangers[name]} of unknown meaning"
        else:
            reasons[key] = reason or _obstacle(outlines[key], format, fits)
    return reasons


def _obstacle(old: Entry, format: Format | None, fits: bool) -> str | None:
    if len(old.shape) != 2 or 0 in old.shape:
        return "not a matrix" if len(old.shape) != 2 else "empty"
    if format is None:
        return "already bf16" if isinstance(old, Tensor) and old.dtype == torch.bfloat16 else None
    # Quantizing twice only adds error.
    if isinstance(old, QuantizedWeight) and format_of(old) is format and format.is_target(old) and not fits:
        return f"already {format.target}"
    return format.obstacle(tuple(old.shape))


def _outline(old: Entry, format: Format | None) -> Entry:
    """What `_convert` will make, on the meta device."""
    if format is None:
        return torch.empty(old.shape, dtype=torch.bfloat16, device="meta")
    if isinstance(old, Tensor):
        return format.outline(tuple(old.shape))
    return replace(format.outline(old.shape, old), full_precision=old.full_precision)


def _check(key: str, found: str | None) -> None:
    if found:
        name = key.removesuffix(".weight")
        raise CheckpointError(
            f"{key} holds {found}, which no model can run. Exclude {name} to copy it as it is"
        )


def _convert(key: str, old: Entry, format: Format | None) -> tuple[Entry, float]:
    _check(key, fault(old, QUANTIZABLE))
    if isinstance(old, QuantizedWeight):
        values = old.dequantize()
    else:
        values = old if old.dtype in FLOATS else old.float()
    if format is None:
        rounded = values.bfloat16()
        return rounded, _error(rounded.reshape(-1), values.reshape(-1))
    if isinstance(old, QuantizedWeight):
        new = replace(format.quantize(values, old), full_precision=old.full_precision)
    else:
        new = format.quantize(values)
    return new, _error(new, values)


def _error(new: Entry, old: Tensor) -> float:
    difference = size = 0.0
    for rows in row_runs(old.shape):
        part = new[rows] if isinstance(new, Tensor) else pick_rows(new, rows).dequantize()
        exact = old[rows].double()
        difference, size = math.hypot(difference, (part - exact).norm()), math.hypot(size, exact.norm())
    return difference / size if size else 0.0
