"""Brings each product's operands into the form that the one GEMM launcher takes."""

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES, Gpu, round_up

_ELEMENTS = {torch.int8: "i8", torch.float8_e4m3fn: "e4m3", torch.float16: "f16", torch.bfloat16: "bf16"}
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
    left_rows, left_row_bytes = _aligned_rows(left, m, k)
    right_rows, right_row_bytes = _aligned_rows(right.contiguous() if right_tiled else right, n, k)
    row_scale = column_scale = None
    if scales is not None:
        row_scale, column_scale = _dense_floats(scales[0]), _dense_floats(scales[1])
    gpu.launch(
        "gemm",
        element=_ELEMENTS[left.dtype],
        rows=m,
        columns=n,
        depth_bytes=round_up(k * left.element_size(), 16),
        left=left_rows,
        left_row_bytes=left_row_bytes,
        right=right_rows,
        right_row_bytes=right_row_bytes,
        right_tiled=right_tiled,
        out=out,
        dtype=DTYPE_CODES.get(out.dtype, 0),  # int32 moves as fp32 does
        row_scale=row_scale,
        scale_each_row=row_scale is not None and row_scale.numel() > 1,
        column_scale=column_scale,
        scale_each_column=column_scale is not None and column_scale.numel() > 1,
        bias=None if bias is None else bias.contiguous(),
        bias_dtype=0 if bias is None else DTYPE_CODES[bias.dtype],
        residual=None if residual is None else residual.contiguous(),
        residual_scale=None if residual_scale is None else residual_scale.contiguous(),
        residual_scale_dtype=0 if residual_scale is None else DTYPE_CODES[residual_scale.dtype],
        tile=forced_tile if tile is None else tile,
    )
