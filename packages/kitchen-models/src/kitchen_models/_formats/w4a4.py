"""ConvRot W4A4: signed nibbles with a scale for each row. Its input has 4 bits too, unless it asks for 8."""

from collections.abc import Mapping
from dataclasses import replace
from reprlib import repr as brief
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, Packed, int4_linear, replayed
from kitchen_models._errors import RefusedError
from kitchen_models._formats.fields import rotation_group
from kitchen_models._formats.int8 import group_for
from kitchen_models._formats.packed import BYTES, IntegerFormat, meta, require
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape, activated


class W4a4(IntegerFormat):
    name = target = "w4a4"
    labels = ("convrot_w4a4",)
    tensors = MappingProxyType({"weight_scale": ()})
    row_axes = MappingProxyType({"weight": 0, "weight_scale": 0})

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        rows, width = require(parts, "weight", BYTES).shape
        require(parts, "weight_scale", FLOATS, (rows,), (rows, 1))
        if obstacle := self.obstacle((rows, 2 * width)):
            raise RefusedError(obstacle)
        if fields.get("linear_dtype", "int4") not in ("int4", "int8"):
            raise RefusedError(
                f"its linear_dtype is {brief(fields['linear_dtype'])}; it must be int4 or int8"
            )
        rotation_group(fields, 2 * width)
        return rows, 2 * width

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        rows, width = tensors["weight"].shape
        return self.weight_of(
            {**tensors, "weight_scale": tensors["weight_scale"].float().flatten()},
            (rows, 2 * width),
            group_size=rotation_group(fields, 2 * width),
            options={"linear_dtype": "int8"} if fields.get("linear_dtype") == "int8" else {},
        )

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"format": self.labels[0], "convrot_groupsize": weight.group_size, **weight.options}

    def label(self, weight: QuantizedWeight) -> str:
        return "w4a4-int8" if weight.options else self.name

    def words(self, weight: QuantizedWeight) -> list[str]:
        return [self.name, f"ConvRot {weight.group_size}", *["INT8 activations"] * bool(weight.options)]

    def packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(weight.codes, "int4")

    def row_scales(self, weight: QuantizedWeight) -> Tensor:
        return weight.scale

    def bound(self, weight: QuantizedWeight) -> float:
        return super().bound(weight) / 16

    def int8_rotation(self, weight: QuantizedWeight) -> int | None:
        return weight.group_size if weight.options else None

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        if weight.options:
            return super().linear(weight, x, bias, dtype, act)
        return replayed(
            int4_linear, activated(x, act), weight.codes, weight.scale, bias, dtype, weight.group_size
        )

    def requantize(self, values: Tensor, old: QuantizedWeight, seed: int) -> QuantizedWeight:
        codes, scale = ck.quantize_convrot_w4a4_weight(values, old.group_size or 1, 64, seed)
        return replace(old, codes=codes, scale=scale)

    def obstacle(self, shape: Shape) -> str | None:
        return f"K = {shape[1]} is not a multiple of 64" if shape[1] % 64 else None

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        rotation = group_for(values.shape[1])
        codes, scale = ck.quantize_convrot_w4a4_weight(values, rotation)
        return QuantizedWeight(codes, scale, rotation, format=self.name, logical_shape=tuple(values.shape))

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        return self.quantize(meta(torch.float32, *shape))
