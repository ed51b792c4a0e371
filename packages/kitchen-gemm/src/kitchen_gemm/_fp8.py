"""The FP8 GEMM. Without an FP8 instruction its operands are widened to fp16, which holds them exactly."""

import torch
from torch import Tensor

from kitchen_core._sdk import Gpu
from kitchen_gemm._gemm import gemm
from kitchen_gemm._widening import widened

# From here on, widening each operand once costs less than widening it in every block that reads it.
_WIDEN_FROM_ROWS = 1024
_ROWS_AT_ONCE = 8192


def scaled_mm_fp8(
    gpu: Gpu,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    _out_dtype: torch.dtype,
    tile: int | None = None,
) -> None:
    rows, is_native = len(a), "e4m3" in gpu.elements or gpu.hopper
    if torch.float8_e5m2 not in (a.dtype, b.dtype) and (is_native or rows < _WIDEN_FROM_ROWS):
        gemm(gpu, out, a, b.T, (scale_a, scale_b), bias, tile=tile)
        return
    weight, scale_a = widened(gpu, b.T), scale_a.reshape(-1).expand(rows)
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        gemm(gpu, out[part], widened(gpu, a[part]), weight, (scale_a[part], scale_b), bias, tile=tile)
