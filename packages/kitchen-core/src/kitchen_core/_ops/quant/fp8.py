"""Conversion to and from FP8."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOAT8S, FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import draws
from kitchen_core._ops.common.broadcast import check_broadcasts_to
from kitchen_core._ops.common.chunks import flat_chunks


def _check_scale(name: str, scale: Tensor, x: Tensor) -> None:
    checks.tensor(name, "scale", scale, FLOATS, device=x.device)
    if scale.numel() != 1:
        checks.refuse(name, "scale", f"of shape {tuple(scale.shape)}", "of one element")


def _check_quantize(name: str, x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    checks.tensor(name, "x", x, FLOATS)
    _check_scale(name, scale, x)
    checks.one_of(name, "output_type", output_type, FLOAT8S)


def _check_dequantize(name: str, x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    checks.tensor(name, "x", x, FLOAT8S)
    _check_scale(name, scale, x)
    checks.one_of(name, "output_type", output_type, FLOATS)


def _check_stochastic(name: str, x: Tensor, rng: Tensor, output_type: torch.dtype) -> None:
    checks.tensor(name, "x", x, FLOATS)
    check_broadcasts_to(name, "rng", rng, x.shape, x.device, (torch.uint8,))
    checks.one_of(name, "output_type", output_type, FLOAT8S)


def _output(x: Tensor, _operand: Tensor, output_type: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=output_type, memory_format=torch.contiguous_format)


def _store_saturated(out: Tensor, values: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    # The sign of a NaN differs between processors, so every NaN gets the code 0x7f.
    out.copy_(values.clamp(-largest, largest)).view(torch.uint8).masked_fill_(values.isnan(), 0x7F)


def _quantize(out: Tensor, x: Tensor, scale: Tensor, _output_type: torch.dtype) -> None:
    divisor = scale.float().masked_fill(scale == 0, math.inf).reshape(1)
    for values, part in flat_chunks(x, out):
        _store_saturated(part, values.float() / divisor)


def _dequantize(out: Tensor, x: Tensor, scale: Tensor, _output_type: torch.dtype) -> None:
    for values, part in flat_chunks(x, out):
        part.copy_(values.float() * scale.float().reshape(1))


def _round_stochastically(out: Tensor, x: Tensor, rng: Tensor, output_type: torch.dtype) -> None:
    info = torch.finfo(output_type)
    for values, random, part in flat_chunks(x, rng.expand(x.shape), out):
        magnitude = values.half().float().abs().clamp_max(info.max)
        binade = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
        step = binade.clamp_min(info.smallest_normal) * info.eps
        rounded = (magnitude / step + random.float() / 256).floor() * step
        _store_saturated(part, rounded.where((values >= 0) | (magnitude == 0), -rounded))


def _quantize_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 203).bfloat16()
    for dtype in FLOAT8S:
        yield Sample(str(dtype), (x, draws.scalar(0.01), dtype), 0.0)


def _dequantize_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 203)
    for dtype in FLOAT8S:
        yield Sample(str(dtype), (x.to(dtype), draws.scalar(0.01), torch.bfloat16), 0.0)


def _stochastic_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 203).bfloat16()
    rng = torch.randint(256, x.shape, generator=generator, dtype=torch.uint8)
    for dtype in FLOAT8S:
        yield Sample(str(dtype), (x, rng, dtype), 0.0)


QUANTIZE_FP8 = Op(
    "quantize_per_tensor_fp8(Tensor x, Tensor scale, ScalarType output_type) -> Tensor",
    "kitchen-quant",
    _check_quantize,
    _output,
    _quantize,
    _quantize_samples,
)
DEQUANTIZE_FP8 = Op(
    "dequantize_per_tensor_fp8(Tensor x, Tensor scale, ScalarType output_type) -> Tensor",
    "kitchen-quant",
    _check_dequantize,
    _output,
    _dequantize,
    _dequantize_samples,
)
STOCHASTIC_ROUNDING_FP8 = Op(
    "stochastic_rounding_fp8(Tensor x, Tensor rng, ScalarType output_type) -> Tensor",
    "kitchen-quant",
    _check_stochastic,
    _output,
    _round_stochastically,
    _stochastic_samples,
)


@public(QUANTIZE_FP8, peer_keeps_layout=True)
def quantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """x / scale, divided in fp32, saturated and rounded once to FP8. A scale of zero gives zeros."""
    return replayed(QUANTIZE_FP8, x, scale, output_type)


@public(DEQUANTIZE_FP8, peer_keeps_layout=True)
def dequantize_per_tensor_fp8(x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16) -> Tensor:
    """x * scale, multiplied in fp32 and rounded once to `output_type`."""
    return replayed(DEQUANTIZE_FP8, x, scale, output_type)


@public(STOCHASTIC_ROUNDING_FP8)
def stochastic_rounding_fp8(x: Tensor, rng: Tensor, output_type: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """Round x to fp16, add rng / 256 of an FP8 step to its magnitude, and truncate. `rng` is left alone."""
    return replayed(STOCHASTIC_ROUNDING_FP8, x, rng, output_type)
