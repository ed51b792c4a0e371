"""The FP8 GEMM. Without an FP8 instruction its operands are widened to fp16, which holds them exactly."""

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES, Gpu, round_up
from kitchen_gemm._gemm import aligned_rows, gemm

# From here on, widening each operand once costs less than widening it in every block that reads it.
_WIDEN_FROM_ROWS = 1024
_ROWS_AT_ONCE = 8192


def _widened(gpu: Gpu, codes: Tensor) -> Tensor:
    """In the order in which the FP8 kernels widen, so the sums have the same bits."""
    rows, depth = codes.shape
    source, row_bytes = aligned_rows(codes, rows, depth)
    depth = round_up(depth, 16)
    out = codes.new_empty((rows, depth), dtype=torch.float16)
    gpu.launch("widen_fp8", source, rows, row_bytes, depth, DTYPE_CODES[codes.dtype], out, 2 * depth)
    return out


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
    weight, scale_a = _widened(gpu, b.T), scale_a.reshape(-1).expand(rows)
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        gemm(gpu, out[part], _widened(gpu, a[part]), weight, (scale_a[part], scale_b), bias, tile=tile)
