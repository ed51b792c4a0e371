"""Runs the elementwise kernels: FP8 conversion, tensorwise INT8, and the INT8 dequantizers."""

import math

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES, SCALE_FLOOR, Gpu, Kernel
from kitchen_quant._operands import dense, trim, widened
from kitchen_quant._plan import group_too_large

# kFlatRun in csrc/arguments.h.
_RUN = 16
_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def quantize_fp8(gpu: Gpu, out: Tensor, x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    kernel = "quantize_" + _FORMATS[output_type]
    gpu.launch(
        "convert_fp8", kernel, x.numel(), x.contiguous(), scale.float(), False, out, DTYPE_CODES[x.dtype]
    )


def dequantize_fp8(gpu: Gpu, out: Tensor, x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    kernel = "dequantize_" + _FORMATS[x.dtype]
    gpu.launch(
        "convert_fp8", kernel, x.numel(), x.contiguous(), scale.float(), False, out, DTYPE_CODES[output_type]
    )


def round_fp8(gpu: Gpu, out: Tensor, x: Tensor, rng: Tensor, output_type: torch.dtype) -> None:
    kernel, code = "stochastic_" + _FORMATS[output_type], DTYPE_CODES[x.dtype]
    rng = rng if rng.shape == x.shape else rng.expand(x.shape)
    gpu.launch("convert_fp8", kernel, x.numel(), x.contiguous(), rng.contiguous(), True, out, code)


def _flat_scales(scale: Tensor, x: Tensor) -> tuple[Tensor, int, int]:
    """FlatScales of csrc/arguments.h. A scale that skips an axis between two of its own is expanded there."""
    scale = scale.to(torch.float32)
    if scale.numel() == 1:
        return scale, 1, 1
    shape = list(scale.shape)
    varying = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    for axis in range(varying[0], varying[-1]):
        shape[axis] = x.shape[axis]
    return scale.expand(shape).contiguous(), math.prod(x.shape[varying[-1] :][1:]), math.prod(shape)


def quantize_tensorwise(
    gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, given: Tensor | None, seed: int
) -> None:
    codes, scale = outputs
    if not x.numel():
        scale.fill_(SCALE_FLOOR) if given is None else scale.copy_(given)
        return
    tensors = x.numel(), x.contiguous(), DTYPE_CODES[x.dtype], codes
    if given is None:
        gpu.launch("quantize_tensor", *tensors, None, 1, 1, scale, torch.zeros_like(scale), seed)
        return
    scales, repeats, count = _flat_scales(given, x)
    returned = scale.copy_(scales) if count == scale.numel() else scales.clone()
    gpu.launch("quantize_tensor", *tensors, scales, repeats, count, returned, None, seed)
    if returned is not scale:
        scale.copy_(returned.amax([axis for axis, size in enumerate(scale.shape) if size == 1], keepdim=True))


def dequantize_int8(gpu: Gpu, out: Tensor, q: Tensor, scale: Tensor, code: int) -> None:
    gpu.launch("dequantize_int8", q.numel(), q.contiguous(), out, code, 1, *_flat_scales(scale, q))


def dequantize_convrot(gpu: Gpu, out: Tensor, q: Tensor, scale: Tensor, group_size: int, code: int) -> None:
    width = q.shape[-1] + -q.shape[-1] % _RUN
    q, written = dense(q, width), widened(out, width)
    scale = scale.to(torch.float32).contiguous()
    gpu.launch("dequantize_int8", q.numel(), q, written, code, group_size, scale, width, scale.numel())
    trim(out, written)


def _inverse_declines(_gpu: Gpu, _q: Tensor, _scale: Tensor, group_size: int, _code: int) -> str | None:
    return group_too_large(group_size)


KERNELS = [
    Kernel(op="quantize_per_tensor_fp8", family="FP8 conversion", run=quantize_fp8, replayable=True),
    Kernel(op="dequantize_per_tensor_fp8", family="FP8 conversion", run=dequantize_fp8, replayable=True),
    Kernel(op="stochastic_rounding_fp8", family="FP8 conversion", run=round_fp8, replayable=True),
    # It copies a given scale, which a replay would not.
    Kernel(op="quantize_int8_tensorwise", family="elementwise INT8", run=quantize_tensorwise),
    Kernel(
        op="dequantize_int8_simple_dtype", family="elementwise INT8", run=dequantize_int8, replayable=True
    ),
    Kernel(
        op="dequantize_int8_convrot_weight_dtype",
        family="elementwise INT8",
        run=dequantize_convrot,
        declines=_inverse_declines,
        replayable=True,
    ),
]
