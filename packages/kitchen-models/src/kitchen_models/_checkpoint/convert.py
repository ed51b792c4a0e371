"""Converts a checkpoint's linear layers to another format, one tensor at a time."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from kitchen_core._sdk import checks
from kitchen_models._checkpoint import policy, writer
from kitchen_models._checkpoint.container import TensorInfo
from kitchen_models._checkpoint.descriptors import Layer, key_of
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.reader import Contents
from kitchen_models._checkpoint.weight import QuantizedWeight, quantize_fp8, quantize_int8

TARGETS = ("int8-convrot", "fp8", "bf16")

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FP8S = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Another converter's notes, which would be false of a file without INT8 layers.
_INT8_METADATA = ("int8_quantized", "int8_model_type")
# Few enough that the rotation's temporaries stay in the processor's cache.
_ELEMENTS_AT_ONCE = 1 << 18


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


def convert_checkpoint(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    to: str = "int8-convrot",
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    progress: bool = False,
) -> list[ConvertedLayer]:
    """Write `source` (a file, or shards) as the one file `target`, with its linear layers in another format.

    `to` is "int8-convrot", "fp8" or "bf16". Sensitive layers are left alone unless a shell-style pattern in
    `include` matches them; those that match `exclude` always are. `target` is replaced whole, or not at all.
    """
    checks.one_of("convert_checkpoint", "to", to, TARGETS)
    include, exclude = ([value] if isinstance(value, str) else value for value in (include, exclude))
    target = Path(target)
    with Contents(source) as contents, torch.no_grad(), torch.device("cpu"):
        contents.require_readable()
        if target.exists() and any(
            map(target.samefile, {contents.container.path, *contents.container.files})
        ):
            raise CheckpointError(f"{target} is the input; name another file to write")
        reasons = _choose(contents.entries, to, include, exclude)
        changed = {key for key, reason in reasons.items() if reason is None}
        planned = {
            key: _outline(contents.outline(key), to) if key in changed else contents.outline(key)
            for key in contents.entries
        }
        layout = {
            name: writer.info_of(tensor)
            for key, outline in planned.items()
            for name, tensor in writer.flatten(key, outline).items()
        }
        metadata = contents.container.metadata
        if not any(isinstance(v, QuantizedWeight) and v.codes.dtype == torch.int8 for v in planned.values()):
            metadata = {name: value for name, value in metadata.items() if name not in _INT8_METADATA}
        errors: dict[str, float] = {}
        total = sum(contents.container.tensors[key].nbytes for key in planned)
        with tqdm(total=total, unit="B", unit_scale=True, disable=not progress, leave=False) as bar:

            def tensors() -> Iterator[tuple[str, Tensor]]:
                for key in planned:
                    value = contents.read(key)
                    if key in changed:
                        value, errors[key] = _convert(key, value, to)
                    yield from writer.flatten(key, value).items()
                    del value
                    bar.update(contents.container.tensors[key].nbytes)

            writer.write(target, layout, tensors(), metadata)
        return [
            ConvertedLayer(
                key.removesuffix(".weight"),
                contents.entries[key].shape,
                format_of(contents.outline(key)),
                format_of(planned[key]),
                errors.get(key),
                reasons[key],
            )
            for key in sorted(reasons, key=policy.natural_order)
        ]


def format_of(value: Tensor | QuantizedWeight) -> str:
    if isinstance(value, Tensor):
        return str(value.dtype).removeprefix("torch.")
    if value.group_size:
        name = f"int8-convrot-{value.group_size}"
    elif value.codes.dtype == torch.int8:
        name = "int8"
    else:
        kind = "e4m3" if value.codes.dtype == torch.float8_e4m3fn else "e5m2"
        name = f"fp8-{kind}-rowwise" if value.scale.ndim else f"fp8-{kind}"
    return f"{name} (full precision)" if value.full_precision else name


def _choose(
    entries: Mapping[str, TensorInfo | Layer], to: str, include: Sequence[str], exclude: Sequence[str]
) -> dict[str, str | None]:
    """For each key that could be converted, the reason to leave it alone or None."""
    layers = {}
    for key, entry in entries.items():
        stem, _, part = key.rpartition(".")
        matrix = (
            part == "weight" and len(entry.shape) == 2 and entry.dtype in (*_FLOATS, *_FP8S, torch.float64)
        )
        if matrix or isinstance(entry, Layer):
            layers[key] = stem
        elif to == "bf16" and entry.dtype in _FP8S:
            layers[key] = key.removesuffix(".weight")
    for option, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            if not any(policy.matches(name, pattern) for name in layers.values()):
                example = f", such as {next(iter(layers.values()))}" if layers else ""
                raise CheckpointError(f"the {option} pattern {pattern!r} matches no linear layer{example}")
    alone = policy.left_alone(list(layers.values()), include, exclude)
    reasons: dict[str, str | None] = {}
    for key, name in layers.items():
        entry, reason = entries[key], alone.get(name)
        if to == "bf16" and (isinstance(entry, Layer) or entry.dtype in _FP8S):
            reasons[key] = reason if reason == policy.EXCLUDED else None
        elif any(key_of(name, part) in entries for part in ("input_scale", "scale_input")):
            reasons[key] = "it has an input scale of unknown meaning"
        else:
            reasons[key] = reason or _obstacle(entry, to)
    return reasons


def _obstacle(entry: TensorInfo | Layer, to: str) -> str | None:
    if len(entry.shape) != 2 or 0 in entry.shape:
        return "not a matrix" if len(entry.shape) != 2 else "empty"
    if isinstance(entry, Layer):
        # Quantizing twice only adds error.
        done = entry.group_size if to == "int8-convrot" else entry.dtype in _FP8S and not entry.per_row
    else:
        done = to == "bf16" and entry.dtype == torch.bfloat16
    if done:
        return f"already {to}"
    if to == "int8-convrot" and not policy.group_size_for(entry.shape[1]):
        return f"K is not a multiple of {policy.GROUP_SIZES[-1]}"
    return None


def _outline(old: Tensor | QuantizedWeight, to: str) -> Tensor | QuantizedWeight:
    """What `_convert` will make, on the meta device."""
    shape = (old.codes if isinstance(old, QuantizedWeight) else old).shape
    if to == "bf16":
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")
    rotated = to == "int8-convrot"
    return QuantizedWeight(
        torch.empty(shape, dtype=torch.int8 if rotated else torch.float8_e4m3fn, device="meta"),
        torch.empty((shape[0], 1) if rotated else (), dtype=torch.float32, device="meta"),
        policy.group_size_for(shape[1]) if rotated else None,
        full_precision=isinstance(old, QuantizedWeight) and old.full_precision,
    )


def _convert(key: str, old: Tensor | QuantizedWeight, to: str) -> tuple[Tensor | QuantizedWeight, float]:
    if isinstance(old, QuantizedWeight):
        values = old.dequantize()
    else:
        values = old if old.dtype in _FLOATS else old.float()
    if values.numel() and not all(extreme.isfinite() for extreme in values.aminmax()):
        raise CheckpointError(f"{key} holds a NaN or an infinity. Exclude the layer to copy it as it is")
    if to == "bf16":
        rounded = values.bfloat16()
        return rounded, _error(rounded.reshape(-1), values.reshape(-1))
    group_size = policy.group_size_for(values.shape[1]) if to == "int8-convrot" else None
    new = _quantize_by_rows(values, group_size) if group_size else quantize_fp8(values)
    if isinstance(old, QuantizedWeight):
        new = replace(new, full_precision=old.full_precision)
    return new, _error(new, values)


def _row_runs(tensor: Tensor) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // math.prod(tensor.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(tensor), step))


def _quantize_by_rows(values: Tensor, group_size: int) -> QuantizedWeight:
    codes = torch.empty(values.shape, dtype=torch.int8)
    scale = torch.empty(len(values), 1, dtype=torch.float32)
    for rows in _row_runs(values):
        part = quantize_int8(values[rows], group_size)
        codes[rows], scale[rows] = part.codes, part.scale
    return QuantizedWeight(codes, scale, group_size)


def _error(new: Tensor | QuantizedWeight, old: Tensor) -> float:
    difference = size = 0.0
    for rows in _row_runs(old):
        if isinstance(new, Tensor):
            part = new[rows]
        else:
            scale = new.scale[rows] if new.scale.ndim else new.scale
            part = replace(new, codes=new.codes[rows], scale=scale).dequantize()
        exact = old[rows].double()
        difference, size = math.hypot(difference, (part - exact).norm()), math.hypot(size, exact.norm())
    return difference / size if size else 0.0
