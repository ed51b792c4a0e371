"""A quantized weight in memory, and the tensors that store it in a file."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import SCALE_FLOOR

FORMAT_NAMES = {
    torch.int8: "int8_tensorwise",
    torch.float8_e4m3fn: "float8_e4m3fn",
    torch.float8_e5m2: "float8_e5m2",
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """weight = Rot(codes * scale), whichever way the file spelt it."""

    # int8, float8_e4m3fn or float8_e5m2. (N, K), except for a convolution's, which has one scale.
    codes: Tensor
    # fp32, of shape () or (N, 1).
    scale: Tensor
    # ConvRot's group size, or None where the weight is not rotated.
    group_size: int | None = None
    # FP8 only: fp32 of shape (), which divides the activations before their cast.
    input_scale: Tensor | None = None
    # The layer asks for a dequantized weight and float activations.
    full_precision: bool = False

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight, with its rotation undone, rounded once to fp32, fp16 or bf16."""
        if dtype not in _FLOATS:
            raise ck.ArgumentError(f"dequantize: dtype is {dtype}; it must be float32, float16 or bfloat16")
        code = _FLOATS.index(dtype)
        if self.group_size:
            return ck.dequantize_int8_convrot_weight_dtype(self.codes, self.scale, self.group_size, code)
        if self.codes.dtype == torch.int8:
            return ck.dequantize_int8_simple_dtype(self.codes, self.scale, code)
        if self.scale.ndim == 0:
            return ck.dequantize_per_tensor_fp8(self.codes, self.scale, dtype)
        return self.codes.float().mul_(self.scale).to(dtype)


def quantize_int8(weight: Tensor, group_size: int) -> QuantizedWeight:
    return QuantizedWeight(*ck.quantize_int8_convrot_weight(weight, group_size), group_size)


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """e4m3, with one scale that takes the largest magnitude to 448."""
    low, high = weight.aminmax()
    largest = torch.maximum(-low, high).float()
    scale = (largest / torch.full_like(largest, 448)).clamp_min(SCALE_FLOOR)
    return QuantizedWeight(ck.quantize_per_tensor_fp8(weight, scale), scale)


def stored_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The layer as ComfyUI stores it, by the last part of each key. Files written so must open for ever."""
    descriptor: dict[str, object] = {"format": FORMAT_NAMES[weight.codes.dtype]}
    tensors = {"weight": weight.codes, "weight_scale": weight.scale}
    if weight.codes.dtype != torch.int8 and weight.scale.ndim:
        # Under the plain name, ComfyUI would take this scale for a scalar.
        descriptor["format"] = f"{descriptor['format']}_rowwise"
        tensors["weight_scale"] = weight.scale.flatten()
    if weight.group_size:
        descriptor |= {"convrot": True, "convrot_groupsize": weight.group_size}
    if weight.full_precision:
        descriptor["full_precision_matrix_mult"] = True
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale
    text = json.dumps(descriptor).encode()
    return tensors | {"comfy_quant": torch.tensor(list(text), dtype=torch.uint8, device="cpu")}
