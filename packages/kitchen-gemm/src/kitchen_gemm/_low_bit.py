"""The products of the low-bit formats, as calls of the one GEMM."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.gemm.low_bit_products import split
from kitchen_core._ops.gemm.terms import are_fused, with_any_terms
from kitchen_core._sdk import Gpu, Kernel, beyond_kernels, tiles
from kitchen_gemm._gemm import gemm, too_deep
from kitchen_gemm._widening import widened


def _gemv(gpu: Gpu, out: Tensor, *args: Any) -> None:
    call, weight = split(args)
    x, tiled, terms = call.x, call.x_form == "tiled", (call.bias, call.residual, call.gate)
    # Each batch item with a gate of its own is a launch, on rows that start where they do untiled.
    if tiled and not (are_fused(out, *terms) and (call.gate is None or call.gate.numel() == out.shape[-1])):
        x, tiled = tiles.untiled(x), False
    product = partial(gemm, gpu, left_tiled=tiled, nibbles=call.x_form == "int4")
    with_any_terms(
        product, out, x, weight, (call.scales, call.weight_scales) if weight.is_integer else None, *terms
    )


def _gemv_declines(gpu: Gpu, *args: Any) -> str | None:
    return beyond_kernels(split(args)[1]) or too_deep(gpu, args[0])


def _int4_gemm(
    gpu: Gpu,
    out: Tensor,
    q: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    _dtype: torch.dtype,
    tile: int | None = None,
) -> None:
    is_native = "i4" in gpu.elements
    if not is_native:
        q = widened(gpu, q.reshape(q.shape[:-1].numel(), q.shape[-1])).unflatten(0, q.shape[:-1] or (1,))
        weight = widened(gpu, weight)
    with_any_terms(
        partial(gemm, gpu, nibbles=is_native, tile=tile), out, q, weight, (scales, weight_scales), bias
    )


def _scaled_halves(
    gpu: Gpu, out: Tensor, a: Tensor, b: Tensor, scale: Tensor, bias: Any, _dtype: Any
) -> None:
    with_any_terms(partial(gemm, gpu), out, a, b, (scale, torch.ones_like(scale)), bias)


KERNELS = [
    Kernel(op="packed_gemv", family="low-bit GEMV", run=_gemv, declines=_gemv_declines, replayable=True),
    Kernel(
        op="int4_gemm",
        family="INT4 GEMM",
        run=_int4_gemm,
        needs=("i8",),
        replayable=True,
        variants=lambda _gpu: [{"tile": 0}, {"tile": 2}],
    ),
    Kernel(
        op="scaled_mm_halves",
        family="16-bit GEMM",
        run=_scaled_halves,
        declines=too_deep,
        needs=("f16", "bf16"),
    ),
]
