"""FP8 codes. Activations are cast to e4m3, by a calibrated scale or else by one for each row."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import FLOAT8S, SCALE_FLOOR, worth_calling
from kitchen_models._errors import RefusedError
from kitchen_models._formats.scaled import Scaled, check_float
from kitchen_models._formats.weight import Fields, Part, QuantizedWeight, Shape, activated, format_of

_LARGEST = 448


class Fp8(Scaled):
    name = "fp8"
    # Old writers label every FP8 layer e4m3, so the weight's own dtype decides.
    labels = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e5m2_rowwise")
    default_for = FLOAT8S
    has_int8_codes = False
    product = "scaled_mm_fp8"
    target = "fp8"

    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        shape = super().check(parts, fields)
        if scale := parts.get("input_scale"):
            check_float(scale)
            if not set(scale.shape) <= {1}:
                raise RefusedError(f"{scale.name} has shape {scale.shape}; it must have one element")
        return shape

    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        weight = super().read(tensors, fields)
        if "input_scale" not in tensors:
            return weight
        scale = tensors["input_scale"].to(torch.float32).reshape(())
        if not 0 < float(scale) < math.inf:
            raise RefusedError(f"input_scale is {float(scale)}; it must be positive and finite")
        # Writers store 1 where they measured nothing. It is kept for the file's sake, and not used.
        return replace(weight, input_scale=scale, options={"uncalibrated": True} if scale == 1 else {})

    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        # Under the plain name, ComfyUI would take row scales for a scalar.
        kind = "_rowwise" if weight.scale.ndim else ""
        rotation = {"convrot": True} if weight.group_size else {}  # So that the writer refuses it.
        return {"format": str(weight.codes.dtype).removeprefix("torch.") + kind, **rotation}

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        flat = {"weight_scale": weight.scale.flatten()} if weight.scale.ndim else {}
        return super().pack(weight) | flat

    def label(self, weight: QuantizedWeight) -> str:
        kind = "e4m3" if weight.codes.dtype == torch.float8_e4m3fn else "e5m2"
        return f"fp8-{kind}-rowwise" if weight.scale.ndim else f"fp8-{kind}"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if weight.scale.ndim == 0:
            return ck.dequantize_per_tensor_fp8(weight.codes, weight.scale, dtype)
        return weight.codes.float().mul_(weight.scale).to(dtype)

    def bound(self, weight: QuantizedWeight) -> float:
        return torch.finfo(weight.codes.dtype).max * float(weight.scale.abs().max())

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        rows = activated(x, act).reshape(-1, x.shape[-1])
        if weight.input_scale is not None and not weight.options.get("uncalibrated"):
            scale = weight.input_scale
            codes = ck.quantize_per_tensor_fp8(rows, scale)
        else:
            # With one scale for all, a huge token or a NaN would take the other tokens with it.
            # It stays in the rows' dtype, so that the quotient does: fp32 would double its bytes.
            largest = torch.linalg.vector_norm(rows, math.inf, dim=1, keepdim=True)
            scale = (largest / _LARGEST).clamp_min(torch.finfo(rows.dtype).tiny)
            codes = ck.quantize_per_tensor_fp8(rows / scale, x.new_ones((), dtype=torch.float32))
        out = ck.scaled_mm_fp8(codes, weight.codes.T, scale, weight.scale.reshape(1, -1), bias, dtype)
        return out.view(*x.shape[:-1], out.shape[1])

    def requantize(self, values: Tensor, old: QuantizedWeight, seed: int) -> QuantizedWeight:
        largest = values.abs().amax(1, keepdim=True) if old.scale.ndim else values.abs().amax()
        scale = (largest / torch.finfo(old.codes.dtype).max).clamp_min(SCALE_FLOOR)
        generator = torch.Generator(values.device).manual_seed(seed)
        noise = torch.randint(256, values.shape, generator=generator, dtype=torch.uint8, device=values.device)
        return replace(
            old, codes=ck.stochastic_rounding_fp8(values / scale, noise, old.codes.dtype), scale=scale
        )

    def uses_kernels(self, device: torch.device) -> bool:
        return worth_calling(self.product, device)

    def is_target(self, weight: QuantizedWeight) -> bool:
        return not weight.scale.ndim

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        """e4m3, with one scale that takes the largest magnitude to 448."""
        low, high = values.aminmax()
        largest = torch.maximum(-low, high).float()
        scale = (largest / torch.full_like(largest, _LARGEST)).clamp_min(SCALE_FLOOR)
        return self._keeping_calibration(ck.quantize_per_tensor_fp8(values, scale), scale, old)

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")
        return self._keeping_calibration(codes, torch.empty((), dtype=torch.float32, device="meta"), old)

    def _keeping_calibration(
        self, codes: Tensor, scale: Tensor, old: QuantizedWeight | None
    ) -> QuantizedWeight:
        """Another format's input scale is made for another range."""
        if old is not None and format_of(old) is self:
            return replace(old, codes=codes, scale=scale)
        return QuantizedWeight(codes, scale)
