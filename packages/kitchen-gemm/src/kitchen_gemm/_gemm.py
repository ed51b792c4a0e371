"""Brings each product's operands into the form that the one GEMM launcher takes."""

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES, Gpu, round_up

# The values of kitchen::Operands.
_OPERANDS = {torch.int8: 0, torch.float8_e4m3fn: 1, torch.float16: 2, torch.bfloat16: 3}
# 256 rows must span less than 4 GiB.
MAX_ROW_BYTES = (1 << 24) - 256

# An index into the tile tables, for tests and tuning. -1 leaves the choice to the launcher.
forced_tile = -1


def _aligned_rows(matrix: Tensor, rows: int, depth: int) -> tuple[Tensor, int]:
    """`matrix` with rows that start on 16 bytes and are zero-padded to them, and the bytes between rows."""
    size = matrix.element_size()
    row_bytes = depth * size
    if row_bytes % 16 == 0 and matrix.data_ptr() % 16 == 0:
        if matrix.is_contiguous():
            return matrix, row_bytes
        matrix = matrix.reshape(rows, depth)
        pitch = matrix.stride(0) * size
        if matrix.stride(1) == 1 and pitch % 16 == 0 and row_bytes <= pitch <= MAX_ROW_BYTES:
            return matrix, pitch
    pitch = round_up(row_bytes, 16)
    copy = matrix.new_empty((rows, pitch), dtype=torch.uint8)
    copy[:, row_bytes:].zero_()
    copy.view(matrix.dtype)[:, :depth].copy_(matrix.reshape(rows, depth))
    return copy, pitch


def _dense_floats(scale: Tensor) -> Tensor:
    return (scale if scale.dtype == torch.float32 else scale.float()).contiguous()


def _term(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if vector is None else (vector.contiguous(), DTYPE_CODES[vector.dtype])


def gemm(
    gpu: Gpu,
    out: Tensor,
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    right_tiled: bool = False,
    tile: int | None = None,
) -> None:
    """out = residual + (left right^T * scales + bias) * residual_scale. `right` is (N, K)."""
    n, k = right.shape
    m = out.numel() // n
    scale_args: tuple[Tensor | bool | None, ...] = (None, False, None, False)
    if scales is not None:
        rows, columns = scales
        scale_args = (_dense_floats(rows), rows.numel() > 1, _dense_floats(columns), columns.numel() > 1)
    gpu.launch(
        "gemm",
        _OPERANDS[left.dtype],
        m,
        n,
        round_up(k * left.element_size(), 16),
        *_aligned_rows(left, m, k),
        *_aligned_rows(right.contiguous() if right_tiled else right, n, k),
        right_tiled,
        out,
        DTYPE_CODES.get(out.dtype, 0),  # int32 moves as fp32 does
        *scale_args,
        *_term(bias),
        None if residual is None else residual.contiguous(),
        *_term(residual_scale),
        forced_tile if tile is None else tile,
    )
