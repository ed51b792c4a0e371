"""The two halves of an INT8 linear, for a model layer that quantizes once for several weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import tiles
from kitchen_core._ops.gemm.int8_linear import INT8_GEMM
from kitchen_core._ops.quant.activation import QUANTIZE_ACTIVATION, Activation


class Int8Input(NamedTuple):
    codes: Tensor
    scales: Tensor
    tiled: bool
    group_size: int


def quantize_input(call: Activation) -> Int8Input:
    tiled = tiles.suit(call.x, call.width)
    codes, scales = replayed(QUANTIZE_ACTIVATION, *call[:-1], tiled)
    return Int8Input(codes, scales, tiled, call.group_size)


def int8_product(
    x: Int8Input,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """residual + (x (weight + up down)^T + bias) * gate. `low_rank` is (down, up), and `up` is bf16."""
    layer = weight, weight_scale, bias, dtype, residual, gate, False, x.tiled
    if low_rank is None:
        return replayed(INT8_GEMM, x.codes, x.scales, *layer, None, None)
    return replayed(_with_low_rank, *x, *low_rank, *layer)


def _with_low_rank(
    q: Tensor, scales: Tensor, tiled: bool, group_size: int, down: Tensor, up: Tensor, *layer: Any
) -> Tensor:
    """The input exists only as codes, so `down` is quantized to meet them. Nothing is kept between calls."""
    down_codes = QUANTIZE_ACTIVATION(*Activation(down, group_size=group_size))
    hidden = INT8_GEMM(q, scales, *down_codes, None, torch.bfloat16, None, None, False, tiled, None, None)
    return INT8_GEMM(q, scales, *layer, hidden, up)
