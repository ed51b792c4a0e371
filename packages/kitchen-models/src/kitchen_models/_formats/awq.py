"""AWQ W4A16: nibbles with a scale and a zero for each group. Its input is not quantized."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from kitchen_core._sdk import FLOATS, Packed
from kitchen_models._errors import RefusedError
from kitchen_models._formats.fields import whole_number
from kitchen_models._formats.packed import BYTES, FloatFormat, largest, require
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape

_ZEROS = "weight_zeros"


class Awq(FloatFormat):
    name = "awq"
    labels = ("awq_w4a16",)
    tensors = MappingProxyType({"weight_scale": (), _ZEROS: ("weight_zero",)})
    row_axes = MappingProxyType({"weight": 0, "weight_scale": 1, _ZEROS: 1})

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        (rows, width), group = require(parts, "weight", BYTES).shape, whole_number(fields, "group_size", 64)
        if 2 * width % group:
            raise RefusedError(f"its group_size of {group} does not divide K = {2 * width}")
        for name in self.tensors:
            require(parts, name, FLOATS, (2 * width // group, rows))
        return rows, 2 * width

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        rows, width = tensors["weight"].shape
        return self.weight_of(tensors, (rows, 2 * width))

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"format": self.labels[0], "group_size": self.packed(weight).group}

    def label(self, weight: QuantizedWeight) -> str:
        return f"awq-{self.packed(weight).group}"

    def packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(
            weight.codes, "awq", weight.scale, weight.extras[_ZEROS], weight.shape[1] // len(weight.scale)
        )

    def bound(self, weight: QuantizedWeight) -> float:
        return 8 * largest(weight.scale) + largest(weight.extras[_ZEROS])
