"""What the low-bit formats share. Each describes its weight to core's decoder, which does the rest."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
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
    packed_int8_product,
    packed_linear,
    quantize_input,
    rotation_for,
)
from kitchen_models._errors import RefusedError
from kitchen_models._formats.values import extremes, fault
from kitchen_models._formats.weight import Format, Part, QuantizedWeight, Shape, activated

BYTES = (torch.int8, torch.uint8)
E4M3 = torch.float8_e4m3fn


def require(
    parts: Mapping[str, Part], name: str, dtypes: Collection[torch.dtype] = FLOATS, *shapes: Sequence[int]
) -> Part:
    """With no `shapes` it must be a matrix."""
    if name not in parts:
        raise RefusedError(f"it has no {name}")
    part = parts[name]
    if part.dtype not in dtypes:
        raise RefusedError(f"{part.name} is {part.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if part.shape not in shapes if shapes else len(part.shape) != 2 or 0 in part.shape:
        wanted = f"{tuple(shapes[0])}, to fit its codes" if shapes else "that of a matrix, and not empty"
        raise RefusedError(f"{part.name} has shape {part.shape}; it must be {wanted}")
    return part


def largest(tensor: Tensor) -> float:
    """Its largest magnitude, or a NaN."""
    return float(torch.tensor([0.0, *extremes(tensor)], dtype=torch.float64, device="cpu").abs().max())


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class PackedFormat(Format):
    # For each tensor that has a part for every row: the axis along which those lie.
    row_axes: Mapping[str, int]
    keeps_shape = False

    @abstractmethod
    def packed(self, weight: QuantizedWeight) -> Packed: ...

    def weight_of(self, tensors: Mapping[str, Tensor], shape: Shape, **settings: Any) -> QuantizedWeight:
        for name, tensor in tensors.items():
            if name != "weight" and not tensor.is_meta and fault(tensor):
                raise RefusedError(f"{name} holds a NaN or an infinity")
        if self.has_int8_codes:
            tensors = {**tensors, "weight": tensors["weight"].view(torch.int8)}
        return QuantizedWeight(format=self.name, logical_shape=shape, **self.unpack(tensors), **settings)

    def words(self, weight: QuantizedWeight) -> list[str]:
        return [self.label(weight)]

    def rows_of(self, weight: QuantizedWeight, name: str, tensor: Tensor) -> Tensor:
        """A tensor in `row_axes`, with one entry of its first axis for each row."""
        return tensor.movedim(self.row_axes[name], 0)

    def from_rows(self, name: str, rows: Tensor) -> Tensor:
        return rows.movedim(0, self.row_axes[name]).contiguous()

    def _rebuilt(
        self, weights: Sequence[QuantizedWeight], combine: Callable[[list[Tensor]], Tensor]
    ) -> QuantizedWeight:
        tensors = {}
        for name, first in self.pack(weights[0]).items():
            if name not in self.row_axes:
                tensors[name] = first.clone()
                continue
            # Few of torch's ops take FP8.
            own = [self.rows_of(w, name, self.pack(w)[name])[: w.shape[0]] for w in weights]
            rows = combine([t.view(torch.uint8) if t.itemsize == 1 else t for t in own])
            tensors[name] = self.from_rows(name, rows.view(first.dtype))
        shape = (len(tensors["weight"]), *weights[0].shape[1:])
        return replace(weights[0], logical_shape=shape, **self.unpack(tensors))

    def pick_rows(self, weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
        return self._rebuilt([weight], lambda own: own[0][rows].clone())

    def concatenate(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
        first = self.pack(weights[0])
        for weight in weights[1:]:
            tensors = self.pack(weight)
            if (self.words(weight), tensors.keys()) != (self.words(weights[0]), first.keys()) or any(
                tensor.dtype != first[name].dtype
                or (name not in self.row_axes and not tensor.equal(first[name]))
                for name, tensor in tensors.items()
            ):
                return None
        return self._rebuilt(weights, torch.cat)


class IntegerFormat(PackedFormat):
    """It decodes to ConvRot INT8."""

    @abstractmethod
    def row_scales(self, weight: QuantizedWeight) -> Tensor: ...

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return expand(self.packed(weight), dtype, self.row_scales(weight), weight.group_size or 1)

    def bound(self, weight: QuantizedWeight) -> float:
        return 128 * largest(self.row_scales(weight)) * math.sqrt(weight.group_size or 1)

    def int8_rotation(self, weight: QuantizedWeight) -> int | None:
        return weight.group_size

    def int8_product(self, weight: QuantizedWeight, x: Int8Input, *terms: Any, **more: Any) -> Tensor:
        return packed_int8_product(x, self.packed(weight), self.row_scales(weight), *terms, **more)

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        codes = quantize_input(Activation(x, act or "none", group_size=weight.group_size or 1))
        return self.int8_product(weight, codes, bias, dtype)


class FloatFormat(PackedFormat):
    """It decodes to floats, and its input stays so unless it is recoded."""

    recodes = True
    product = "fp16_linear"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return expand(self.packed(weight), dtype)[:, : weight.shape[1]].contiguous()

    def int8_rotation(self, weight: QuantizedWeight) -> int | None:
        takes = weight.recode and self.packed(weight).shape == weight.shape
        return rotation_for(weight.shape[1]) if takes else None

    def int8_product(self, weight: QuantizedWeight, x: Int8Input, *terms: Any, **more: Any) -> Tensor:
        return packed_int8_product(x, self.packed(weight), None, *terms, **more)

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        packed, x = self.packed(weight), activated(x, act)
        if padding := packed.shape[1] - x.shape[-1]:
            x = functional.pad(x, (0, padding))
        return packed_linear(x, packed, bias, dtype, weight.recode)
