"""A linear layer on a packed weight. A few rows read it as it is. For more, each call writes it out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kitchen_core._engine.replay import replayed
from kitchen_core._ops.gemm.fp16_linear import FP16_LINEAR
from kitchen_core._ops.gemm.int8_layer import Int8Input, int8_product, quantize_input
from kitchen_core._ops.gemm.low_bit_products import FEW_ROWS, PACKED_GEMV, Gemv
from kitchen_core._ops.quant.activation import Activation
from kitchen_core._ops.quant.dequantizers import expand, recorrected
from kitchen_core._ops.quant.expansion import RECODE
from kitchen_core._ops.quant.packing import Packed

# The most that a weight takes while it is written out. A larger one goes in pieces.
SCRATCH_BYTES = 1 << 28
_PIECE_UNIT = 256


def has_few_rows(x: Tensor) -> bool:
    return x.shape[:-1].numel() <= FEW_ROWS


def rotation_for(depth: int) -> int:
    """The group in which a weight is recoded."""
    return next((size for size in (256, 64, 16, 4) if depth % size == 0), 1)


def _in_pieces(
    weight: Packed, element_bytes: int, product: Callable[[Packed, Callable[..., Any]], Tensor]
) -> Tensor:
    """product(piece, own) gives the piece's columns. own(term) is its part of a term that ends in N."""
    n, k = weight.shape
    if n * k * element_bytes <= SCRATCH_BYTES:
        return product(weight, lambda term, axis=-1: term)
    step, out = max(1, SCRATCH_BYTES // (k * element_bytes * _PIECE_UNIT)) * _PIECE_UNIT, None
    for start in range(0, n, step):
        count = min(step, n - start)

        def own(term: Tensor | None, axis: int = -1, start: int = start, count: int = count) -> Tensor | None:
            return (
                term
                if term is None or not term.ndim or term.shape[axis] != n
                else term.narrow(axis, start, count)
            )

        part = product(weight.part(start, start + count), own)
        out = part.new_empty((*part.shape[:-1], n)) if out is None else out
        out[..., start : start + count] = part
        del part
    assert out is not None
    return out


def packed_int8_product(
    x: Int8Input,
    weight: Packed,
    row_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    correction: Tensor | None = None,
) -> Tensor:
    """`int8_product`. A format of integers has `row_scales`. Any other, or a `correction`, is recoded."""
    if weight.is_integer and low_rank is None and correction is None and has_few_rows(x.codes):
        call = Gemv(
            x.codes, "tiled" if x.tiled else "int8", x.scales, row_scales, bias, dtype, residual, gate
        )
        return replayed(PACKED_GEMV, *call, *weight)

    def product(piece: Packed, own: Callable[..., Any]) -> Tensor:
        if row_scales is None:
            codes, scales = replayed(RECODE, *piece, x.group_size)
        elif correction is not None:
            codes, scales = recorrected(piece, own(row_scales.reshape(-1)), own(correction))
        else:
            codes, scales = expand(piece, torch.int8), own(row_scales.reshape(-1))
        adapter = None if low_rank is None else (low_rank[0], own(low_rank[1], 0))
        return int8_product(x, codes, scales, own(bias), dtype, own(residual), own(gate), adapter)

    # A correction is added in fp32, beside the codes.
    return _in_pieces(weight, 1 if correction is None else 5, product)


def packed_linear(
    x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype, recode: bool = False
) -> Tensor:
    """x W^T + bias in `dtype`, for a format of floats. With `recode`, more than a few rows run as INT8."""
    if has_few_rows(x):
        return replayed(PACKED_GEMV, *Gemv(x, "floats", None, None, bias, dtype), *weight)
    if recode:
        codes = quantize_input(Activation(x, group_size=rotation_for(x.shape[-1])))
        return packed_int8_product(codes, weight, None, bias, dtype)
    x = x.to(dtype)
    return _in_pieces(
        weight,
        dtype.itemsize,
        lambda piece, own: replayed(FP16_LINEAR, x, expand(piece, dtype), own(bias), None, None),
    )
