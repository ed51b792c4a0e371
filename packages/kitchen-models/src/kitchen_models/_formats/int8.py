"""INT8 codes, plain or rotated by ConvRot. Activations get a fresh scale for each row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import DTYPE_CODES
from kitchen_models._formats.fields import is_rotated, rotation_group
from kitchen_models._formats.scaled import Scaled
from kitchen_models._formats.values import row_runs
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape

# The sizes that comfy-kitchen's AMD kernels take too, so that a converted file runs without Kitchen.
_GROUP_SIZES = (256, 64, 16)


class Int8(Scaled):
    name = "int8"
    labels = ("int8_tensorwise",)
    default_for = (torch.int8,)
    may_be_rotated = True
    is_int8_matrix = True
    target = "int8-convrot"

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        shape = super().check(parts, fields)
        if is_rotated(fields):
            rotation_group(fields, shape[1])
        return shape

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        weight = super().read(tensors, fields)
        if not is_rotated(fields):
            return weight
        return replace(weight, group_size=rotation_group(fields, weight.shape[1]))

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        rotation = {"convrot": True, "convrot_groupsize": weight.group_size} if weight.group_size else {}
        return {"format": self.labels[0], **rotation}

    def label(self, weight: QuantizedWeight) -> str:
        return f"int8-convrot-{weight.group_size}" if weight.group_size else "int8"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        code = DTYPE_CODES[dtype]
        if weight.group_size:
            return ck.dequantize_int8_convrot_weight_dtype(
                weight.codes, weight.scale, weight.group_size, code
            )
        return ck.dequantize_int8_simple_dtype(weight.codes, weight.scale, code)

    def bound(self, weight: QuantizedWeight) -> float:
        return 128 * float(weight.scale.abs().max()) * (weight.group_size or 1) ** 0.5

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        group = weight.group_size
        return ck.int8_linear(x, weight.codes, weight.scale, bias, dtype, bool(group), group or 256, act)

    def requantize(self, values: Tensor, old: QuantizedWeight, seed: int) -> QuantizedWeight:
        if old.group_size:
            codes, scale = ck.quantize_int8_convrot_weight(values, old.group_size, seed)
        elif old.scale.ndim:
            codes, scale = ck.quantize_int8_rowwise(values, seed)
        else:
            codes, scale = ck.quantize_int8_tensorwise(values, None, seed)
        return replace(old, codes=codes, scale=scale)

    def obstacle(self, shape: Shape) -> str | None:
        smallest = _GROUP_SIZES[-1]
        return f"K = {shape[1]} is not a multiple of {smallest}" if shape[1] % smallest else None

    def is_target(self, weight: QuantizedWeight) -> bool:
        return bool(weight.group_size)

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        group = group_for(values.shape[1])
        if not values.is_cpu:
            return QuantizedWeight(*ck.quantize_int8_convrot_weight(values, group), group)
        codes = values.new_empty(values.shape, dtype=torch.int8)
        scale = values.new_empty((len(values), 1), dtype=torch.float32)
        for rows in row_runs(values.shape):
            codes[rows], scale[rows] = ck.quantize_int8_convrot_weight(values[rows], group)
        return QuantizedWeight(codes, scale, group)

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        codes = torch.empty(shape, dtype=torch.int8, device="meta")
        scale = torch.empty((shape[0], 1), dtype=torch.float32, device="meta")
        return QuantizedWeight(codes, scale, group_for(shape[1]))


def group_for(width: int) -> int:
    return next(size for size in _GROUP_SIZES if width % size == 0)
