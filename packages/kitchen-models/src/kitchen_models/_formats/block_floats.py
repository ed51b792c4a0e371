"""NVFP4 and MXFP8: tiny floats, with a swizzled scale for each block. Their input is not quantized."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, SCALE_FLOOR, Packed, round_up
from kitchen_models._errors import RefusedError
from kitchen_models._formats.packed import BYTES, E4M3, FloatFormat, largest, meta, require
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape

_BLOCKS, _WHOLE, _COLUMNS = "weight_scale", "weight_scale_2", "pre_quant_scale"
_SCALARS = ((), (1,), (1, 1))


class _BlockFloats(FloatFormat):
    """A block has `padding` values."""

    row_axes = MappingProxyType({"weight": 0, _BLOCKS: 0})
    has_int8_codes = False
    values_per_byte: int

    def _scale_shape(self, codes: Shape) -> tuple[int, int]:
        return round_up(codes[0], 128), round_up(codes[1] * self.values_per_byte // self.padding, 4)

    def _check_blocks(
        self, parts: Mapping[str, Part], codes: tuple[torch.dtype, ...], scales: torch.dtype
    ) -> Shape:
        shape = require(parts, "weight", codes).shape
        depth, blocks = shape[1] * self.values_per_byte, self._scale_shape(shape)
        if depth % self.padding:
            raise RefusedError(f"K = {depth} is not a multiple of {self.padding}")
        require(parts, _BLOCKS, (scales, torch.uint8), blocks, (math.prod(blocks),))
        if "input_scale" in parts:
            require(parts, "input_scale", FLOATS, *_SCALARS)
        return shape[0], depth

    def _read(
        self, tensors: Mapping[str, Tensor], codes: torch.dtype, scales: torch.dtype
    ) -> QuantizedWeight:
        shape = tensors["weight"].shape
        own = {
            "weight": tensors["weight"].view(codes),
            _BLOCKS: tensors[_BLOCKS].view(scales).view(self._scale_shape(shape)),
        }
        return self.weight_of({**tensors, **own}, (shape[0], shape[1] * self.values_per_byte))

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"format": self.name}

    def label(self, weight: QuantizedWeight) -> str:
        return self.name

    def words(self, weight: QuantizedWeight) -> list[str]:
        return [
            self.name,
            *["column scales"] * (_COLUMNS in weight.extras),
            *["input scale"] * (weight.input_scale is not None),
        ]

    def packed(self, weight: QuantizedWeight) -> Packed:
        columns, depth = weight.extras.get(_COLUMNS), weight.codes.shape[1] * self.values_per_byte
        if columns is not None and len(columns) < depth:
            columns = functional.pad(columns, (0, depth - len(columns)))
        packed = Packed(weight.codes, self.name, weight.scale, weight.extras.get(_WHOLE), 0, columns)
        return packed if len(weight.codes) == weight.shape[0] else packed.part(0, weight.shape[0])

    def rows_of(self, weight: QuantizedWeight, name: str, tensor: Tensor) -> Tensor:
        return ck.from_blocked(tensor, *tensor.shape) if name == _BLOCKS else tensor

    def from_rows(self, name: str, rows: Tensor) -> Tensor:
        return ck.to_blocked(rows, flatten=False) if name == _BLOCKS else rows

    def pick_rows(self, weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
        """For a run of rows, only the bands of scales that hold them are unswizzled."""
        start, stop, step = rows.indices(weight.shape[0]) if isinstance(rows, slice) else (0, 0, 0)
        if step == 1 and start < stop:
            first = start // 128 * 128
            weight = replace(
                weight,
                codes=weight.codes[first:stop],
                scale=weight.scale[first : round_up(stop, 128)],
                logical_shape=(stop - first, weight.shape[1]),
            )
            rows = slice(start - first, None)
        return super().pick_rows(weight, rows)

    def looks_padded(self, weight: QuantizedWeight) -> bool:
        # A byte's last value is in its low bits.
        codes, magnitude = weight.codes.view(torch.uint8), 0x7F >> 4 * (self.values_per_byte - 1)
        return not (codes[-1].any() and (codes[:, -1] & magnitude).any())

    def obstacle(self, shape: Shape) -> str | None:
        fits = not (shape[0] % self.padding or shape[1] % self.padding)
        return None if fits else f"{shape[0]} x {shape[1]} is not in multiples of {self.padding}"

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        return self.quantize(meta(torch.float32, *shape))


class Nvfp4(_BlockFloats):
    name = target = "nvfp4"
    labels = ("nvfp4",)
    tensors = MappingProxyType(dict.fromkeys((_BLOCKS, _WHOLE, "input_scale", _COLUMNS), ()))
    padding, values_per_byte = 16, 2

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        shape = self._check_blocks(parts, BYTES, E4M3)
        require(parts, _WHOLE, FLOATS, *_SCALARS)
        if _COLUMNS in parts:
            require(parts, _COLUMNS, FLOATS, *((shape[1] - padding,) for padding in range(self.padding)))
        return shape

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        return self._read({**tensors, _WHOLE: tensors[_WHOLE].float().reshape(())}, torch.uint8, E4M3)

    def bound(self, weight: QuantizedWeight) -> float:
        return 6 * math.prod(map(largest, (weight.scale, *weight.extras.values())))

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        low, high = values.aminmax()
        size = torch.maximum(-low, high).float()
        whole = (size / torch.full_like(size, 6 * 448)).clamp_min(SCALE_FLOOR)
        codes, scales = ck.quantize_nvfp4(values, whole)
        return QuantizedWeight(
            codes, scales, format=self.name, logical_shape=tuple(values.shape), extras={_WHOLE: whole}
        )


class Mxfp8(_BlockFloats):
    name = target = "mxfp8"
    labels = ("mxfp8",)
    tensors = MappingProxyType(dict.fromkeys((_BLOCKS, "input_scale"), ()))
    padding, values_per_byte = 32, 1

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        return self._check_blocks(parts, (E4M3, torch.uint8), torch.float8_e8m0fnu)

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        weight = self._read(tensors, E4M3, torch.uint8)
        if weight.scale.max() == 255:
            raise RefusedError(f"{_BLOCKS} holds a NaN")
        return weight

    def bound(self, weight: QuantizedWeight) -> float:
        return 448 * 2.0 ** (int(weight.scale.max()) - 127)

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        codes, scales = ck.quantize_mxfp8(values)
        return QuantizedWeight(
            codes, scales.view(torch.uint8), format=self.name, logical_shape=tuple(values.shape)
        )
