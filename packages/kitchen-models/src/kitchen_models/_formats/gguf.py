"""GGUF's block types. In a state dict, such a weight is its bytes and a descriptor of Kitchen's own."""

import math
from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import GGUF_TYPES, Packed, expand, rotation_for
from kitchen_models._errors import CheckpointError, RefusedError
from kitchen_models._formats.fields import whole_number
from kitchen_models._formats.packed import FloatFormat, largest, require
from kitchen_models._formats.weight import Fields, Format, Part, QuantizedWeight, Shape

# No value is larger than this times the largest of its block's fp16 numbers.
_REACH = 128 * 32


def weight_of(blocks: Tensor, ggml_type: int, shape: Shape) -> QuantizedWeight:
    return QuantizedWeight(
        blocks, blocks.new_empty(0), format=Gguf.name, logical_shape=shape, options={"ggml_type": ggml_type}
    )


def _has_whole_rows(weight: QuantizedWeight) -> bool:
    """In some files a matrix was flattened first, and its blocks straddle its rows."""
    return len(weight.codes) == weight.shape[0]


def _recoded(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    return ck.quantize_int8_convrot_weight(weight.dequantize(), rotation_for(weight.shape[1]))


class Gguf(FloatFormat):
    name = "gguf"
    labels = ("gguf",)
    tensors = MappingProxyType({})
    row_axes = MappingProxyType({"weight": 0})
    is_comfy_layout = False
    has_int8_codes = False

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        (rows, width), shape = require(parts, "weight", (torch.uint8,)).shape, fields.get("shape")
        block = GGUF_TYPES.get(whole_number(fields, "ggml_type"))
        if block is None:
            raise RefusedError(f"its ggml_type is {fields['ggml_type']}; Kitchen reads {list(GGUF_TYPES)}")
        is_shape = (
            isinstance(shape, list) and 1 < len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)
        )
        if (
            not is_shape
            or width % block.size
            or math.prod(fields["shape"]) != rows * width // block.size * block.elements
        ):
            raise RefusedError(
                f"its shape is {brief(shape)}, which does not fit {rows} x {width} bytes of {block.name}"
            )
        return tuple(fields["shape"])

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        return weight_of(tensors["weight"], fields["ggml_type"], tuple(fields["shape"]))

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"format": self.name, **weight.options, "shape": list(weight.shape)}

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes}

    def unpack(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {"codes": tensors["weight"], "scale": tensors["weight"].new_empty(0)}

    def label(self, weight: QuantizedWeight) -> str:
        return f"gguf-{self.packed(weight).packing}"

    def packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(weight.codes, GGUF_TYPES[weight.options["ggml_type"]].name)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return expand(self.packed(weight), dtype).view(weight.shape)

    def bound(self, weight: QuantizedWeight) -> float:
        block = GGUF_TYPES[weight.options["ggml_type"]]
        halves = weight.codes.reshape(-1, block.size).view(torch.float16)
        return _REACH * largest(halves[:, [at // 2 for at in block.halves]])

    def pick_rows(self, weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
        if not _has_whole_rows(weight):
            raise CheckpointError(
                "a weight whose blocks straddle its rows cannot be split: run `kitchen convert` first"
            )
        return super().pick_rows(weight, rows)

    def concatenate(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
        return super().concatenate(weights) if all(map(_has_whole_rows, weights)) else None

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        if _has_whole_rows(weight):
            return super().linear(weight, x, bias, dtype, act)
        if not weight.recode or weight.shape[1] % 4:
            return Format.linear(self, weight, x, bias, dtype, act)
        return ck.int8_linear(x, *_recoded(weight), bias, dtype, True, rotation_for(weight.shape[1]), act)
