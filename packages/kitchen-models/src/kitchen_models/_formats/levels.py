"""W3A8 to W6A8: ConvRot INT8, compressed to a few levels in each group of columns."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, PACKINGS, Int8Input, Packed
from kitchen_models._errors import RefusedError
from kitchen_models._formats.fields import rotation_group, whole_number
from kitchen_models._formats.int8 import group_for
from kitchen_models._formats.packed import BYTES, E4M3, IntegerFormat, meta, require
from kitchen_models._formats.weight import FORMATS, Fields, Part, QuantizedWeight, Shape

_STEPS, _ROWS, _CODEBOOK, _CORRECTION = (
    "weight_s_rel",
    "weight_s_channel",
    "weight_codebook",
    "weight_correction",
)


class Levels(IntegerFormat):
    tensors = MappingProxyType(dict.fromkeys((_STEPS, _ROWS, _CODEBOOK, _CORRECTION), ()))
    row_axes = MappingProxyType({"weight": 0, _STEPS: 0, _ROWS: 0, _CORRECTION: 1})

    def __init__(self, bits: int) -> None:
        self.name = self.target = f"w{bits}a8"
        self.labels = ("asym_w4a8_int8" if bits == 4 else f"w{bits}a8_int8",)
        # The groups are those of the published files.
        self.bits, self.group = bits, 32 if bits == 6 else 16

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        """The tensors tell the bits, whichever of the four names the descriptor has."""
        (rows, width), steps = (
            require(parts, "weight", BYTES).shape,
            require(parts, _STEPS, (E4M3, torch.uint8, torch.float32)),
        )
        group = whole_number(fields, "group_size", 16)
        depth = group * steps.shape[1]
        bits, rest = divmod(8 * width, depth)
        unit = PACKINGS.get(f"w{bits}a8", (0,))[0]
        if (
            rest
            or not unit
            or depth % unit
            or steps.shape[0] != rows
            or (group % 16 and (bits, group) not in ((4, 4), (4, 8)))
        ):
            raise RefusedError(
                f"{steps.name} has shape {steps.shape}, which in groups of {group} does not fit codes of "
                f"{(rows, width)} with 3 to 6 bits each"
            )
        require(parts, _ROWS, FLOATS, (rows,), (rows, 1))
        if bits > 4 and (other := next((name for name in (_CODEBOOK, _CORRECTION) if name in parts), None)):
            raise RefusedError(f"it has a {other}, which {bits} bits do not take")
        if bits == 3 or _CODEBOOK in parts:
            require(parts, _CODEBOOK, FLOATS, (1 << bits,))
        if _CORRECTION in parts:
            require(parts, _CORRECTION, FLOATS, steps.shape[::-1])
        rotation_group(fields, depth)
        return rows, depth

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        own, (rows, width) = dict(tensors), tensors["weight"].shape
        depth = whole_number(fields, "group_size", 16) * own[_STEPS].shape[1]
        own[_STEPS] = own[_STEPS].view(E4M3) if own[_STEPS].itemsize == 1 else own[_STEPS]
        own |= {name: own[name].float().flatten() for name in (_ROWS, _CODEBOOK) if name in own}
        format = FORMATS[f"w{8 * width // depth}a8"]
        assert isinstance(format, Levels)
        return format.weight_of(own, (rows, depth), group_size=rotation_group(fields, depth))

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {
            "format": self.labels[0],
            "group_size": _group(weight),
            "convrot_groupsize": weight.group_size,
        }

    def label(self, weight: QuantizedWeight) -> str:
        return self.name

    def words(self, weight: QuantizedWeight) -> list[str]:
        extras = [name.removeprefix("weight_") for name in (_CODEBOOK, _CORRECTION) if name in weight.extras]
        wide = ["fp32 steps"] * (weight.scale.dtype == torch.float32)
        return [self.name, f"groups of {_group(weight)}", f"ConvRot {weight.group_size}", *extras, *wide]

    def packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(weight.codes, self.name, weight.scale, weight.extras.get(_CODEBOOK), _group(weight))

    def row_scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.extras[_ROWS]

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        tensors = (
            weight.codes,
            weight.scale,
            weight.extras[_ROWS],
            *map(weight.extras.get, (_CODEBOOK, _CORRECTION)),
        )
        return ck.dequantize_w4a8_int8_weight(*tensors, _group(weight), weight.group_size or 1, dtype)  # type: ignore[arg-type,call-arg]

    def bound(self, weight: QuantizedWeight) -> float:
        return math.inf if _CORRECTION in weight.extras else super().bound(weight)

    def int8_product(self, weight: QuantizedWeight, x: Int8Input, *terms: Any, **more: Any) -> Tensor:
        return super().int8_product(weight, x, *terms, correction=weight.extras.get(_CORRECTION), **more)

    def _made(self, values: Tensor, group: int, rotation: int, **settings: Any) -> QuantizedWeight:
        parts = ck.quantize_w4a8_int8_weight(values, group, rotation, bits=self.bits, **settings)
        names = ("weight", _STEPS, _ROWS, _CORRECTION, _CODEBOOK)
        fields = self.unpack(dict(zip(names, parts, strict=True)))
        return QuantizedWeight(
            format=self.name, logical_shape=tuple(values.shape), group_size=rotation, **fields
        )

    def requantize(self, values: Tensor, old: QuantizedWeight, seed: int) -> QuantizedWeight:
        codebook = old.extras.get(_CODEBOOK)
        new = self._made(
            values, _group(old), old.group_size or 1, symmetric=_CORRECTION not in old.extras,
            scale_dtype=old.scale.dtype, codebook=codebook is not None, codebook_tensor=codebook,
            stochastic_rounding=seed,
        )  # fmt: skip
        return replace(new, full_precision=old.full_precision)

    def obstacle(self, shape: Shape) -> str | None:
        unit = PACKINGS[self.name][0]
        return f"K = {shape[1]} is not a multiple of {unit}" if shape[1] % unit else None

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        return self._made(values, self.group, group_for(values.shape[1]))

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        return self.quantize(meta(torch.float32, *shape))


def _group(weight: QuantizedWeight) -> int:
    return weight.shape[1] // weight.scale.shape[1]
