"""INT8 quantization by rows or by tensor, and its inverse."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.common.broadcast import check_broadcasts, in_slabs
from kitchen_core._ops.common.chunks import flat_chunks

# Tensorwise noise takes its coordinates from the flat index, as if rows were this long.
_NOISE_ROW = 1 << 20


def _check_rowwise(name: str, x: Tensor, _seed: int) -> None:
    codes.check_rows(name, "x", x, FLOATS)


def _rowwise_outputs(x: Tensor, _seed: int) -> tuple[Tensor, Tensor]:
    return codes.row_outputs(x, x.shape[-1])


def _rowwise(outputs: tuple[Tensor, Tensor], x: Tensor, seed: int) -> None:
    for first_row, (rows, q, scales) in codes.row_chunks(x, *outputs):
        codes.quantize_rows(q, scales, rows.float(), seed, first_row)


def _rowwise_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 320).half()
    yield Sample("nearest", (x, 0), 0.0)
    yield Sample("stochastic", (x, 7), 0.0)


def _check_tensorwise(name: str, x: Tensor, scale: Tensor | None, _seed: int) -> None:
    checks.tensor(name, "x", x, FLOATS)
    if scale is not None:
        check_broadcasts(name, "scale", scale, x)


def _tensorwise_outputs(x: Tensor, scale: Tensor | None, _seed: int) -> tuple[Tensor, Tensor]:
    return (
        torch.empty_like(x, dtype=torch.int8, memory_format=torch.contiguous_format),
        torch.empty(() if scale is None else scale.shape, dtype=torch.float32, device=x.device),
    )


def _tensorwise(outputs: tuple[Tensor, Tensor], x: Tensor, given: Tensor | None, seed: int) -> None:
    q, scale = outputs
    if given is None:
        largest = torch.zeros_like(scale)
        for (values,) in flat_chunks(x):
            largest = largest.maximum(values.abs().amax().float())
        given = codes.scale_for(largest)
    scale.copy_(given)
    start = 0
    for values, part, used, returned in in_slabs(x, q, given, scale):
        dither = None
        if seed:
            index = torch.arange(start, start + values.numel(), device=x.device).view(values.shape)
            dither = codes.noise(seed, index // _NOISE_ROW, index % _NOISE_ROW)
        part.copy_(codes.encode(values.float(), used.float(), dither))
        returned.masked_fill_((~values.isfinite()).sum_to_size(returned.shape) > 0, math.nan)
        start += values.numel()


def _tensorwise_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 67).bfloat16()
    yield Sample("computed scale", (x, None, 0), 0.0)
    yield Sample("given scale, stochastic", (x, draws.scalar(0.02), 7), 0.0)


def _check_dequantize(name: str, q: Tensor, scale: Tensor, output_dtype_code: int) -> None:
    checks.tensor(name, "q", q, (torch.int8,))
    check_broadcasts(name, "scale", scale, q)
    codes.check_dtype_code(name, output_dtype_code)


def _dequantize_output(q: Tensor, _scale: Tensor, output_dtype_code: int) -> Tensor:
    return torch.empty_like(q, dtype=FLOATS[output_dtype_code], memory_format=torch.contiguous_format)


def _dequantize(out: Tensor, q: Tensor, scale: Tensor, _output_dtype_code: int) -> None:
    for part, values, factor in in_slabs(out, q, scale):
        part.copy_(values.float() * factor.float())


def _dequantize_samples(generator: torch.Generator) -> Iterator[Sample]:
    q = torch.randint(-127, 128, (3, 80), generator=generator, dtype=torch.int8)
    yield Sample("by rows", (q, draws.uniform(generator, 3, 1), 2), 0.0)


QUANTIZE_ROWWISE = Op(
    "quantize_int8_rowwise(Tensor x, int seed) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_rowwise,
    _rowwise_outputs,
    _rowwise,
    _rowwise_samples,
)
QUANTIZE_TENSORWISE = Op(
    "quantize_int8_tensorwise(Tensor x, Tensor? scale, int seed) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_tensorwise,
    _tensorwise_outputs,
    _tensorwise,
    _tensorwise_samples,
)
DEQUANTIZE_SIMPLE = Op(
    "dequantize_int8_simple_dtype(Tensor q, Tensor scale, int output_dtype_code) -> Tensor",
    "kitchen-quant",
    _check_dequantize,
    _dequantize_output,
    _dequantize,
    _dequantize_samples,
)


@public(QUANTIZE_ROWWISE, peer_keeps_layout=True)
def quantize_int8_rowwise(x: Tensor, stochastic_rounding: int | None = 0) -> tuple[Tensor, Tensor]:
    """Int8 codes of x's shape, and fp32 scales (..., 1): each row's largest magnitude over 127.

    A positive `stochastic_rounding` is a seed. A row that holds a NaN or infinity gets a NaN scale.
    """
    seed = codes.seed_of("quantize_int8_rowwise", stochastic_rounding)
    if isinstance(x, Tensor) and not x.ndim:
        q, scale = QUANTIZE_ROWWISE(x[None], seed)
        return q[0], scale[0]
    # A seed seldom comes twice, so its call is not worth remembering.
    return QUANTIZE_ROWWISE(x, seed) if seed else replayed(QUANTIZE_ROWWISE, x, 0)


@public(QUANTIZE_TENSORWISE, peer_keeps_layout=True)
def quantize_int8_tensorwise(
    x: Tensor, scale: Tensor | float | str | None = None, stochastic_rounding: int | None = 0
) -> tuple[Tensor, Tensor]:
    """Int8 codes of x's shape, and their fp32 scale: the largest magnitude over 127, unless one is given.

    A positive `stochastic_rounding` is a seed. The scale comes back as NaN if x holds a NaN or infinity.
    """
    name = "quantize_int8_tensorwise"
    if isinstance(scale, str) and scale == "recalculate":
        scale = None
    elif isinstance(scale, Tensor):
        scale = scale if scale.is_complex() else scale.float()
    elif scale is not None:
        scale = checks.plain(scale)
        if not isinstance(scale, (int, float)) or not 1e-37 <= scale <= 1e37:
            allowed = "a number from 1e-37 to 1e37, a tensor, None or 'recalculate'"
            checks.refuse(name, "scale", repr(scale), allowed)
        checks.tensor(name, "x", x, FLOATS)
        scale = torch.full((), scale, dtype=torch.float32, device=x.device)
    return QUANTIZE_TENSORWISE(x, scale, codes.seed_of(name, stochastic_rounding))


@public(DEQUANTIZE_SIMPLE, peer_keeps_layout=True)
def dequantize_int8_simple(q: Tensor, scale: Tensor) -> Tensor:
    """q * scale in fp32. `scale` broadcasts to q."""
    DEQUANTIZE_SIMPLE.check("dequantize_int8_simple", q, scale, 0)
    return DEQUANTIZE_SIMPLE.prechecked(q, scale, 0)


@public(DEQUANTIZE_SIMPLE, peer_keeps_layout=True)
def dequantize_int8_simple_dtype(q: Tensor, scale: Tensor, output_dtype_code: int) -> Tensor:
    """q * scale in fp32, rounded once to fp32 (code 0), fp16 (1) or bf16 (2). `scale` broadcasts to q."""
    return replayed(DEQUANTIZE_SIMPLE, q, scale, output_dtype_code)
