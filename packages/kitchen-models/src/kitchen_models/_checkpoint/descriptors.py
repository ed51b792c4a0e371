"""Finds a file's quantized layers, in each of the ways that ComfyUI and the converters describe them."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor

from kitchen_core._sdk import FLOATS
from kitchen_models._checkpoint import header
from kitchen_models._checkpoint.companions import Companions, could_be_codes, is_foreign, is_fp8
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import RefusedError
from kitchen_models._formats import FORMATS, Format, Part, format_for_codes
from kitchen_models._formats.fields import flag, is_rotated
from kitchen_models._formats.values import extremes

WEIGHT_SCALES = ("weight_scale", "scale_weight")
_MARKER = "scaled_fp8"
_DESCRIPTOR_LIMIT_BYTES = 1 << 16
# What some writers call the format of a layer that they left in floats.
_NO_FORMAT = ("", "none", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16")
_ALWAYS_UNDERSTOOD = ("weight", "bias", "comfy_quant", _MARKER)

Parts = Mapping[str, TensorInfo]


@dataclass(frozen=True)
class Layer:
    """What the headers say of a quantized layer."""

    format: Format
    shape: tuple[int, ...]
    # Of its tensors, by the format's names for them.
    keys: Mapping[str, str]
    fields: Mapping[str, Any]
    full_precision: bool


@dataclass
class Survey:
    layers: dict[str, Layer] = field(default_factory=dict)
    # The cause, by layer.
    refused: dict[str, str] = field(default_factory=dict)
    # The keys that are not ordinary tensors: codes, scales, descriptors and markers.
    consumed: set[str] = field(default_factory=set)


def key_of(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part


def split_key(key: str) -> tuple[str, str]:
    """The inverse of `key_of`."""
    stem, _, part = key.rpartition(".")
    return (stem, part) if stem else ("", key)


def survey(
    tensors: Mapping[str, TensorInfo], read: Callable[[str], Tensor], headers: Sequence[str]
) -> Survey:
    """Reads no weight. `headers` are the values of `_quantization_metadata`."""
    return _Surveyor(tensors, read, headers).run()


class _Surveyor:
    def __init__(
        self, tensors: Mapping[str, TensorInfo], read: Callable[[str], Tensor], headers: Sequence[str]
    ) -> None:
        self.tensors, self.read, self.has_header = tensors, read, bool(headers)
        self.stems: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for key, info in tensors.items():
            stem, part = split_key(key)
            self.stems[stem][part] = info
        self.markers = {stem: parts[_MARKER] for stem, parts in self.stems.items() if _MARKER in parts}
        weights = [stem for stem, parts in self.stems.items() if "weight" in parts]
        self.entries, self.unplaced = header.place(header.entries_of(headers), weights)
        self.companions = Companions(tensors)
        self.found = Survey(consumed={key_of(stem, _MARKER) for stem in self.markers})
        lost = (
            key_of(stem, part)
            for stem, parts in self.stems.items()
            for part in WEIGHT_SCALES
            if part in parts and "weight" not in parts
        )
        # It may be the scale of any FP8 weight that has none.
        self.lost_scale = next(lost, None)

    def run(self) -> Survey:
        found = self.found
        for stem, parts in self.stems.items():
            try:
                self._add(stem, parts)
                for key in (key_of(stem, part) for part in parts if part not in _ALWAYS_UNDERSTOOD):
                    if key not in found.consumed and (stranger := self.companions.of_other(key)):
                        raise _not_understood(f"{key} is {self.tensors[key].dtype}", stranger)
            except RefusedError as cause:
                found.layers.pop(stem, None)
                found.refused[stem] = str(cause)
                found.consumed.update(key_of(stem, part) for part in parts if part != "bias")
        return found

    def _add(self, stem: str, parts: Parts) -> None:
        own = ["comfy_quant"]
        descriptor = self._descriptor(stem, parts)
        fields = _fields(descriptor)
        if format := self._format(stem, parts, fields):
            if format.may_be_rotated and descriptor is None:
                self._require_no_rotation(parts)
            self.found.layers[stem] = self._layer(stem, parts, format, fields)
            own += ["weight", *_spellings(format)]
        elif "weight" in parts:
            own += WEIGHT_SCALES
        self.found.consumed.update(key_of(stem, part) for part in own if part in parts)

    def _descriptor(self, stem: str, parts: Parts) -> Any:
        if self.entries.get(stem):
            return self.entries[stem]
        if (
            not self.has_header
            and "scale_weight" in parts
            and "weight" in parts
            and is_fp8(parts["weight"].dtype)
        ):
            prefixes = ["", *(prefix[:-1] for prefix, _ in header.splits(f"{stem}."))]
            if markers := [self.markers[prefix] for prefix in prefixes if prefix in self.markers]:
                return {"full_precision_matrix_mult": markers[-1].nbytes == 2 * markers[-1].dtype.itemsize}
        if "comfy_quant" in parts:
            return _decode(parts["comfy_quant"], key_of(stem, "comfy_quant"), self.read)
        return {} if stem in self.entries else None

    def _require_no_rotation(self, parts: Parts) -> None:
        if "comfy_quant" in parts:
            raise RefusedError("its comfy_quant is blank, so its rotation is unknown")
        if self.unplaced:
            raise RefusedError(
                f"it has no descriptor, and the header's entry {self.unplaced[0]!r} fits no single layer, "
                "so its rotation is unknown"
            )

    def _format(self, stem: str, parts: Parts, fields: Mapping[str, Any]) -> Format | None:
        """None for an ordinary weight, or a module that has none."""
        label, weight = fields.get("format"), parts.get("weight")
        format = next((format for format in FORMATS.values() if label in format.labels), None)
        if label is not None and format is None:
            known = ", ".join(label for format in FORMATS.values() for label in format.labels)
            raise RefusedError(f"its format is {brief(label)}; Kitchen reads {known}")
        if format:
            if weight is None:
                raise RefusedError("it has a descriptor and no weight")
            own = (*_ALWAYS_UNDERSTOOD, *_spellings(format))
            second_scale = next((part for part in WEIGHT_SCALES if part in parts and part not in own), None)
            if stranger := second_scale or self.companions.of_described(parts, own):
                raise RefusedError(f"it has a {stranger}, which is no part of {label}")
            return format
        if weight is None:
            return None
        if stranger := next(filter(is_foreign, parts), None):
            raise RefusedError(f"it has a {stranger}, and no descriptor names its format")
        if hints := [hint for hint in ("linear_dtype", "group_size") if hint in fields]:
            raise RefusedError(f"it names no format, and its {hints[0]} is for one that must be named")
        return self._unnamed_format(stem, parts, is_rotated(fields))

    def _unnamed_format(self, stem: str, parts: Parts, rotated: bool) -> Format | None:
        weight, scales = parts["weight"], [part for part in WEIGHT_SCALES if part in parts]
        format = format_for_codes(weight.dtype)
        if could_be_codes(weight):
            understood = (*_ALWAYS_UNDERSTOOD, *(_spellings(format) if format and scales else ()))
            if stranger := self.companions.of_weight(stem, weight, understood):
                raise _not_understood(f"its weight is {weight.dtype}", stranger)
            # FP8 with nothing beside it is a plain cast, and so an ordinary tensor.
            is_bytes = weight.dtype.itemsize == 1 and not is_fp8(weight.dtype)
            is_plain = not scales and not (is_bytes and len(weight.shape) > 1)
            if is_plain and self.lost_scale and len(weight.shape) > 1:
                raise RefusedError(
                    f"its weight is {weight.dtype} with no scale, and {self.lost_scale} has no weight"
                )
        else:
            # Whether another scale has been applied already, nothing says.
            is_plain = all(self._is_idle(key_of(stem, part), weight) for part in scales)
        if is_plain and not rotated:
            return None
        if format is None:
            needed = " or ".join(str(dtype) for format in FORMATS.values() for dtype in format.default_for)
            raise RefusedError(f"its weight is {weight.dtype}; a scaled or rotated weight needs {needed}")
        return format

    def _is_idle(self, key: str, weight: TensorInfo) -> bool:
        """Whether a scale is empty or all ones."""
        scale = self.tensors[key]
        is_small = scale.nbytes <= scale.dtype.itemsize * max((1, *weight.shape[:1]))
        return not scale.nbytes or (is_small and set(extremes(self.read(key))) == {1})

    def _layer(self, stem: str, parts: Parts, format: Format, fields: Mapping[str, Any]) -> Layer:
        named = {}
        for name, others in {"weight": (), **format.tensors}.items():
            present = [part for part in (name, *others) if part in parts]
            if len(present) > 1:
                raise RefusedError(f"it has both {' and '.join(present)}")
            if present:
                named[name] = Part(present[0], *parts[present[0]])
        keys = {name: key_of(stem, part.name) for name, part in named.items()}
        shape = format.check(named, fields)
        if format.bias_is_shifted(fields):
            bias = parts.get("bias")
            if bias is None or bias.shape != shape[:1] or bias.dtype not in FLOATS:
                raise RefusedError(f"its input is shifted, so it needs a bias of {shape[0]} floats")
        return Layer(format, shape, keys, fields, bool(flag(fields, "full_precision_matrix_mult")))


def _not_understood(codes: str, stranger: str) -> RefusedError:
    return RefusedError(
        f"{codes}, and Kitchen does not know what {stranger} does to it. "
        "Get the model in floats, in GGUF, or in one of ComfyUI's formats"
    )


def _spellings(format: Format) -> list[str]:
    return [spelling for name, others in format.tensors.items() for spelling in (name, *others)]


def _decode(info: TensorInfo, key: str, read: Callable[[str], Tensor]) -> Any:
    """None for a blank one, which some writers put beside each float layer."""
    if not info.nbytes:
        return None
    if info.dtype != torch.uint8 or len(info.shape) != 1 or info.nbytes > _DESCRIPTOR_LIMIT_BYTES:
        raise RefusedError(
            f"comfy_quant is {info.dtype} of shape {info.shape}; "
            f"it must be a uint8 vector of at most {_DESCRIPTOR_LIMIT_BYTES} bytes"
        )
    text = bytes(read(key).tolist()).rstrip(b"\0 \t\r\n")
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        raise RefusedError(f"comfy_quant is not JSON: {text[:40]!r}") from None


def _fields(descriptor: Any) -> dict[str, Any]:
    if descriptor is None or isinstance(descriptor, str):
        descriptor = {"format": descriptor}
    if not isinstance(descriptor, dict) or not isinstance(descriptor.get("params") or {}, dict):
        raise RefusedError(f"its descriptor is {brief(descriptor)}; it and its params must be JSON objects")
    levels = (descriptor.get("params") or {}, descriptor)
    fields = {name: value for level in levels for name, value in level.items() if value is not None}
    if fields.get("format") in _NO_FORMAT:
        del fields["format"]
    return fields
