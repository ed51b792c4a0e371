"""What INT8 and FP8 share: a byte for each value, and a scale for the tensor or for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from kitchen_core._sdk import FLOATS
from kitchen_models._errors import RefusedError
from kitchen_models._formats.fields import is_rotated
from kitchen_models._formats.values import fault
from kitchen_models._formats.weight import Fields, Format, Part, QuantizedWeight, Shape


class Scaled(Format):
    tensors = MappingProxyType({"weight_scale": ("scale_weight",), "input_scale": ("scale_input",)})

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        weight, scale = parts["weight"], parts.get("weight_scale")
        if weight.dtype not in self.default_for:
            needed = " or ".join(map(str, self.default_for))
            raise RefusedError(f"its weight is {weight.dtype}; {fields['format']} needs {needed}")
        if scale is None:
            raise RefusedError(f"its weight is {weight.dtype}, and it has no weight_scale")
        check_float(scale)
        by_rows = len(weight.shape) == 2 and scale.shape in (weight.shape[:1], (weight.shape[0], 1))
        if not by_rows and not set(scale.shape) <= {1}:
            raise RefusedError(
                f"{scale.name} has shape {scale.shape} for a weight of {weight.shape}; "
                "it must have one element, or one for each row of a matrix"
            )
        if is_rotated(fields) and not (self.may_be_rotated and len(weight.shape) == 2):
            raise RefusedError(
                f"it is rotated, and its weight is {weight.dtype} of shape {weight.shape}; "
                "ConvRot is defined for INT8 matrices"
            )
        return weight.shape

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        scale = tensors["weight_scale"].to(torch.float32)
        if fault(scale):
            raise RefusedError("weight_scale holds a NaN or an infinity")
        return QuantizedWeight(
            tensors["weight"], scale.reshape(() if scale.numel() == 1 else (len(scale), 1))
        )

    def unpack(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Any]:
        fields = super().unpack(tensors)
        if fields["scale"].ndim == 1:
            fields["scale"] = fields["scale"][:, None]
        return fields

    def words(self, weight: QuantizedWeight) -> list[str]:
        words = [str(weight.codes.dtype).removeprefix("torch.")]
        if weight.group_size:
            words.append(f"ConvRot {weight.group_size}")
        # One row's scale is one scale, and a file does not tell them apart.
        if bool(weight.scale.ndim) != bool(weight.group_size) and weight.shape[:1] != (1,):
            words.append("row scales" if weight.scale.ndim else "one scale")
        if weight.input_scale is not None:
            words.append("input scale")
        return words

    def pick_rows(self, weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
        return replace(
            weight,
            codes=weight.codes.view(torch.uint8)[rows].view(weight.codes.dtype),
            scale=(weight.scale[rows] if weight.scale.ndim else weight.scale).clone(),
            input_scale=None if weight.input_scale is None else weight.input_scale.clone(),
        )

    def concatenate(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
        first = weights[0]
        if any(weight.codes.dtype != first.codes.dtype for weight in weights):
            return None
        # They share their input. The largest scale clips least, and the data's own never does.
        scales = [w.input_scale for w in weights if w.input_scale is not None and not w.options]
        return replace(
            first,
            codes=torch.cat([weight.codes.view(torch.uint8) for weight in weights]).view(first.codes.dtype),
            scale=torch.cat([weight.scale.reshape(-1, 1).expand(weight.shape[0], 1) for weight in weights]),
            input_scale=torch.stack(scales).amax(0) if len(scales) == len(weights) else None,
            options={},
        )


def check_float(part: Part) -> None:
    if part.dtype not in (*FLOATS, torch.float64):
        raise RefusedError(f"{part.name} is {part.dtype}; it must be a float of 16 bits or more")
