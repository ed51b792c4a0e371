"""Finds a file's quantized layers, in each of the ways that ComfyUI and the converters describe them."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kitchen_models._checkpoint.container import HEADER_KEY, TensorInfo
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.weight import FORMAT_NAMES

_FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FORMATS = {
    "int8_tensorwise": (torch.int8,),
    # Old writers label every FP8 layer e4m3, so the weight's own dtype decides.
    **{f"{FORMAT_NAMES[dtype]}{kind}": _FP8S for dtype in _FP8S for kind in ("", "_rowwise")},
}
_SCALES = ("weight_scale", "scale_weight")
_INPUT_SCALES = ("input_scale", "scale_input")
# Any of these beside a weight changes its meaning.
_FOREIGN = (
    "weight_scale_2", "weight_scale_inv", "weight_s_rel", "weight_s_channel", "weight_codebook",
    "weight_correction", "weight_zeros", "weight_zero_point", "pre_quant_scale",
)  # fmt: skip
_MARKER = "scaled_fp8"
_DESCRIPTOR_LIMIT_BYTES = 1 << 16


@dataclass(frozen=True)
class Layer:
    """What the headers say of a quantized layer."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    per_row: bool
    group_size: int | None
    full_precision: bool
    scale_key: str
    input_scale_key: str | None


@dataclass
class Survey:
    layers: dict[str, Layer] = field(default_factory=dict)
    # The cause, by layer.
    refused: dict[str, str] = field(default_factory=dict)
    # The keys that are not ordinary tensors: codes, scales, descriptors and markers.
    consumed: set[str] = field(default_factory=set)


class _RefusedError(Exception):
    pass


def key_of(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part


def survey(
    tensors: Mapping[str, TensorInfo], read: Callable[[str], Tensor], headers: Sequence[str]
) -> Survey:
    """Reads no tensor but the descriptors. `headers` are the values of `_quantization_metadata`."""
    stems: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for key, info in tensors.items():
        stem, _, part = key.rpartition(".")
        stems[stem][part] = info
    markers = {stem: parts[_MARKER] for stem, parts in stems.items() if _MARKER in parts}
    found = Survey(consumed={key_of(stem, _MARKER) for stem in markers})
    weights = [stem for stem, parts in stems.items() if "weight" in parts]
    entries, unplaced = _place(_header_entries(headers), weights)

    for stem, parts in stems.items():
        if stem not in entries and not _looks_quantized(parts):
            continue
        own = ("weight", "comfy_quant", *_SCALES, *_INPUT_SCALES, *_FOREIGN)
        found.consumed.update(key_of(stem, part) for part in own if part in parts)
        marker = None if headers else _marker_over(stem, markers)
        try:
            if stem in entries:
                descriptor = entries[stem]
            elif marker and "scale_weight" in parts and _has_weight(parts, _FP8S):
                descriptor = {"full_precision_matrix_mult": marker.nbytes == 2 * marker.dtype.itemsize}
            elif "comfy_quant" in parts:
                descriptor = _decode(parts["comfy_quant"], key_of(stem, "comfy_quant"), read)
            elif unplaced and _has_weight(parts, (torch.int8,)):
                raise _RefusedError(
                    f"it has no descriptor, and the header's entry {unplaced[0]!r} fits no single layer, "
                    "so its rotation is unknown"
                )
            else:
                descriptor = {}
            found.layers[stem] = _layer(stem, parts, descriptor)
        except _RefusedError as cause:
            found.refused[stem] = str(cause)
    return found


def _has_weight(parts: Mapping[str, TensorInfo], dtypes: Collection[torch.dtype]) -> bool:
    return "weight" in parts and parts["weight"].dtype in dtypes


def _looks_quantized(parts: Mapping[str, TensorInfo]) -> bool:
    """FP8 with nothing beside it is a plain cast, and so an ordinary tensor."""
    if "comfy_quant" in parts:
        return True
    if "weight" not in parts:
        return False
    codes = parts["weight"].dtype in (torch.int8, torch.uint8) and len(parts["weight"].shape) > 1
    return codes or any(part in parts for part in (*_SCALES, *_FOREIGN))


def _marker_over(stem: str, markers: Mapping[str, TensorInfo]) -> TensorInfo | None:
    prefixes = [prefix for prefix in markers if not prefix or f"{stem}.".startswith(f"{prefix}.")]
    return markers[max(prefixes, key=len)] if prefixes else None


def _header_entries(headers: Sequence[str]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for text in dict.fromkeys(headers):
        try:
            header = json.loads(text)
            layers, version = header["layers"].items(), str(header.get("format_version", "1.0"))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            raise CheckpointError(f'{HEADER_KEY} is not JSON of the form {{"layers": {{...}}}}') from None
        if version.partition(".")[0] != "1":
            raise CheckpointError(f"{HEADER_KEY} has format_version {version}; Kitchen reads 1.x")
        for name, entry in layers:
            if entries.setdefault(name, entry) != entry:
                raise CheckpointError(f"the shards' {HEADER_KEY} disagree about {name}")
    return entries


def _suffixes(name: str) -> list[tuple[str, str]]:
    """Each (prefix, rest) that splits the name after a dot."""
    return [(name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]


def _place(entries: Mapping[str, Any], stems: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The entries by the stem of their keys, and the names that fit no single stem.

    Either side may carry a prefix that the other lacks. The prefix that places most entries is the one.
    """
    known = set(stems)
    by_suffix = defaultdict(list)
    for stem in stems:
        for prefix, rest in _suffixes(stem):
            by_suffix[rest].append((("keys", prefix), stem))
    candidates = {}
    for name in entries:
        stripped = [(("header", prefix), rest) for prefix, rest in _suffixes(name) if rest in known]
        candidates[name] = dict([(("", ""), name)] * (name in known) + by_suffix[name] + stripped)
    votes = Counter(prefix for options in candidates.values() for prefix in options)
    placed = {name: entries[name] for name in entries if name in known}
    unplaced = []
    for name, options in candidates.items():
        if name in known:
            continue
        most = max((votes[prefix] for prefix in options), default=0)
        best = [stem for prefix, stem in options.items() if votes[prefix] == most]
        if len(best) == 1:
            placed.setdefault(best[0], entries[name])
        else:
            unplaced.append(name)
    return placed, unplaced


def _decode(info: TensorInfo, key: str, read: Callable[[str], Tensor]) -> Any:
    if info.dtype != torch.uint8 or len(info.shape) != 1 or info.nbytes > _DESCRIPTOR_LIMIT_BYTES:
        raise _RefusedError(
            f"comfy_quant is {info.dtype} of shape {info.shape}; "
            f"it must be a uint8 vector of at most {_DESCRIPTOR_LIMIT_BYTES} bytes"
        )
    text = bytes(read(key).tolist()).rstrip(b"\0")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise _RefusedError(f"comfy_quant is not JSON: {text[:40]!r}") from None


def _layer(stem: str, parts: Mapping[str, TensorInfo], descriptor: Any) -> Layer:
    fields = _fields(descriptor)
    weight = _checked_weight(parts, fields)
    scale = _one_of(parts, _SCALES)
    if scale is None:
        raise _RefusedError(f"its weight is {weight.dtype}, and it has no weight_scale")
    per_row = _is_per_row(scale, parts[scale], weight)
    # INT8 activations get a fresh scale for each row.
    input_scale = _one_of(parts, _INPUT_SCALES) if weight.dtype in _FP8S else None
    if input_scale and not set(parts[input_scale].shape) <= {1}:
        raise _RefusedError(f"{input_scale} has shape {parts[input_scale].shape}; it must have one element")
    return Layer(
        weight.dtype,
        weight.shape,
        per_row,
        _group_size(fields, weight),
        bool(_flag(fields, "full_precision_matrix_mult")),
        key_of(stem, scale),
        input_scale and key_of(stem, input_scale),
    )


def _fields(descriptor: Any) -> dict[str, Any]:
    if isinstance(descriptor, str):
        return {"format": descriptor}
    if not isinstance(descriptor, dict) or not isinstance(descriptor.get("params") or {}, dict):
        raise _RefusedError(f"its descriptor is {descriptor!r:.80}; it and its params must be JSON objects")
    levels = (descriptor.get("params") or {}, descriptor)
    return {name: value for level in levels for name, value in level.items() if value is not None}


def _checked_weight(parts: Mapping[str, TensorInfo], fields: Mapping[str, Any]) -> TensorInfo:
    name = fields.get("format")
    if name is not None and not (isinstance(name, str) and name in _FORMATS):
        raise _RefusedError(f"its format is {name!r:.80}; Kitchen reads {', '.join(FORMAT_NAMES.values())}")
    if "weight" not in parts:
        raise _RefusedError("it has a descriptor and no weight")
    if foreign := [part for part in _FOREIGN if part in parts]:
        raise _RefusedError(f"it has a {foreign[0]}, which belongs to a format that Kitchen lacks")
    if name is None and (hints := [hint for hint in ("linear_dtype", "group_size") if hint in fields]):
        raise _RefusedError(f"it names no format, and its {hints[0]} belongs to one that Kitchen lacks")
    weight = parts["weight"]
    allowed = _FORMATS[name] if name else tuple(FORMAT_NAMES)
    if weight.dtype not in allowed:
        needed = " or ".join(map(str, allowed))
        raise _RefusedError(f"its weight is {weight.dtype}; {name or 'a scaled weight'} needs {needed}")
    return weight


def _one_of(parts: Mapping[str, TensorInfo], spellings: Sequence[str]) -> str | None:
    present = [part for part in spellings if part in parts]
    if len(present) > 1:
        raise _RefusedError(f"it has both {' and '.join(present)}")
    if present and parts[present[0]].dtype not in _FLOATS:
        raise _RefusedError(
            f"{present[0]} is {parts[present[0]].dtype}; it must be a float of 16 bits or more"
        )
    return present[0] if present else None


def _is_per_row(part: str, scale: TensorInfo, weight: TensorInfo) -> bool:
    if set(scale.shape) <= {1}:
        return False
    if len(weight.shape) == 2 and scale.shape in (weight.shape[:1], (weight.shape[0], 1)):
        return True
    raise _RefusedError(
        f"{part} has shape {scale.shape} for a weight of {weight.shape}; "
        "it must have one element, or one for each row of a matrix"
    )


def _flag(fields: Mapping[str, Any], name: str) -> bool | None:
    if name not in fields:
        return None
    if fields[name] not in (True, False):
        raise _RefusedError(f"{name} is {fields[name]!r:.80}; it must be true or false")
    return bool(fields[name])


def _group_size(fields: Mapping[str, Any], weight: TensorInfo) -> int | None:
    # `quarot` is an older name for the same rotation.
    flags = {_flag(fields, name) for name in ("convrot", "quarot")} - {None}
    if len(flags) > 1:
        raise _RefusedError("its convrot and quarot flags disagree")
    if True not in flags:
        return None
    if weight.dtype != torch.int8 or len(weight.shape) != 2:
        raise _RefusedError(
            f"it is rotated, and its weight is {weight.dtype} of shape {weight.shape}; "
            "ConvRot is defined for INT8 matrices"
        )
    sizes = [fields[name] for name in ("convrot_groupsize", "quarot_groupsize") if name in fields]
    size = sizes[0] if sizes else 256
    if sizes and size != sizes[-1]:
        raise _RefusedError("its convrot_groupsize and quarot_groupsize disagree")
    if size not in [4**power for power in range(1, 16)]:
        raise _RefusedError(
            f"its rotation group is {size!r:.80}, not a power of 4, and the file does not say which matrix "
            "was used. Convert the float model again, with a group of 256, 64 or 16"
        )
    if weight.shape[1] % size:
        origin = "" if sizes else " (the default: the file gives none)"
        raise _RefusedError(f"its rotation group of {size}{origin} does not divide K = {weight.shape[1]}")
    return int(size)
