"""SVDQuant: W = nibbles * scales / smooth + up down^T.

A layer is always recoded to ConvRot INT8. That is more accurate than the 4-bit input that the format was made
for, and needs no rescaling inside the product.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._sdk import (
    FLOATS,
    Activation,
    Int8Input,
    Packed,
    expand,
    has_few_rows,
    packed_linear,
    quantize_input,
    rotation_for,
    svdquant_untiled,
)
from kitchen_models._errors import RefusedError
from kitchen_models._formats.fields import flag
from kitchen_models._formats.packed import BYTES, FloatFormat, largest, require
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape, activated

_DOWN, _UP, _SMOOTH = "proj_down", "proj_up", "smooth_factor"
# What a layer with `act_unsigned` adds to its input, so that a GELU's results are not negative.
_SHIFT = 0.171875


class SvdQuant(FloatFormat):
    name = "svdquant"
    labels = ("svdquant_w4a4",)
    tensors = MappingProxyType(
        {"weight_scale": (), **{name: (f"weight_{name}",) for name in (_DOWN, _UP, _SMOOTH)}}
    )
    row_axes = MappingProxyType({"weight": 0, "weight_scale": 1, _UP: 0})
    recodes = False

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        depth, rank = require(parts, _DOWN).shape
        if depth % 64:
            raise RefusedError(f"K = {depth} is not a multiple of 64")
        stored, groups = parts["weight"].shape, depth // 64
        bands = max((1, *stored[:1]))
        rows = bands * (128 if len(stored) == 4 else 1)
        for name, dtypes, plain, tiled in (
            ("weight", BYTES, (rows, depth // 2), (bands, groups, 32, 128)),
            ("weight_scale", FLOATS, (groups, rows), (bands, groups, 128)),
            (_UP, FLOATS, (rows, rank), (bands, rank, 128)),
        ):
            require(parts, name, dtypes, *((tiled, plain) if len(stored) == 4 else (plain,)))
        require(parts, _SMOOTH, FLOATS, (depth,))
        return rows, depth

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        names = ("weight", "weight_scale", _UP)
        plain = svdquant_untiled(*(tensors[name] for name in names))
        if not tensors[_SMOOTH].all():
            raise RefusedError(f"{_SMOOTH} holds a zero")
        own = {name: tensor.contiguous() for name, tensor in zip(names, plain, strict=True)}
        return self.weight_of({**tensors, **own}, (len(plain[0]), len(tensors[_DOWN])))

    def bias_is_shifted(self, fields: Fields) -> bool:
        return bool(flag(fields, "act_unsigned"))

    def bias_shift(self, weight: QuantizedWeight) -> Tensor:
        shifts = weight.scale.new_full(weight.shape[1:], _SHIFT, dtype=torch.float32)
        return packed_linear(shifts, self.packed(weight), None, torch.float32)

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"format": self.labels[0]}

    def label(self, weight: QuantizedWeight) -> str:
        return f"svdquant-{weight.extras[_UP].shape[1]}"

    def packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(weight.codes, "svdquant", weight.scale, None, 64, weight.extras[_SMOOTH])

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        values = expand(self.packed(weight), torch.float32)
        return values.addmm_(weight.extras[_UP].float(), weight.extras[_DOWN].T.float()).to(dtype)

    def bound(self, weight: QuantizedWeight) -> float:
        down, up, smooth = (weight.extras[name] for name in (_DOWN, _UP, _SMOOTH))
        return 8 * largest(weight.scale) / float(smooth.abs().min()) + up.shape[1] * largest(up) * largest(
            down
        )

    def int8_rotation(self, weight: QuantizedWeight) -> int | None:
        return rotation_for(weight.shape[1])

    def int8_product(
        self,
        weight: QuantizedWeight,
        x: Int8Input,
        bias: Tensor | None,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
        low_rank: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        down, up = weight.extras[_DOWN].T, weight.extras[_UP].bfloat16()
        if low_rank:
            down, up = torch.cat((down, low_rank[0])), torch.cat((up, low_rank[1]), 1)
        return super().int8_product(weight, x, bias, dtype, residual, gate, (down, up))

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        if not has_few_rows(x):
            codes = quantize_input(Activation(x, act or "none", group_size=rotation_for(weight.shape[1])))
            return self.int8_product(weight, codes, bias, dtype)
        x = activated(x, act)
        branch = functional.linear(x.float() @ weight.extras[_DOWN].float(), weight.extras[_UP].float())
        return (packed_linear(x, self.packed(weight), bias, torch.float32) + branch).to(dtype)
