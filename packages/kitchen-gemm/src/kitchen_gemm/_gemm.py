"""Brings each product's operands into the form that the one GEMM launcher takes."""

import torch
from torch import Tensor

from kitchen_core._sdk import DTYPE_CODES, Gpu, Packed, for_launcher, round_up

_ELEMENTS = {torch.int8: "i8", torch.float8_e4m3fn: "e4m3", torch.float16: "f16", torch.bfloat16: "bf16"}
# 256 rows must span less than 4 GiB.
MAX_ROW_BYTES = (1 << 24) - 256

# An index into the tile tables, for tests and tuning. -1 leaves the choice to the launcher.
forced_tile = -1


def too_deep(_gpu: Gpu, left: Tensor, *_: object) -> str | None:
    most = MAX_ROW_BYTES // 2
    return f"the kernel takes K up to {most}" if left.shape[-1] > most else None


def aligned_rows(matrix: Tensor, rows: int, depth: int) -> tuple[Tensor, int]:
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
    right: Tensor | Packed,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    left_tiled: bool = False,
    right_tiled: bool = False,
    nibbles: bool = False,
    tile: int | None = None,
) -> None:
    """The `product` of `with_any_terms`. With `nibbles`, each byte of `left` is two elements."""
    n, k = right.shape[0], left.shape[-1]
    m = out.numel() // n
    left_rows, left_row_bytes = aligned_rows(left, m, k)
    if isinstance(right, Packed):
        packed, right_rows, right_row_bytes = for_launcher(right), None, 0
    else:
        packed, (right_rows, right_row_bytes) = (
            None,
            aligned_rows(right.contiguous() if right_tiled else right, n, k),
        )
    rank = low_rank[1].shape[1] if low_rank else 0
    hidden, hidden_row_bytes = aligned_rows(low_rank[0], m, rank) if low_rank else (None, 0)
    up, up_row_bytes = aligned_rows(low_rank[1], n, rank) if low_rank else (None, 0)
    items, residual_scale_bytes = 1, 0
    if residual_scale is not None:
        if n > 1 and residual_scale.stride(-1) != 1:
            residual_scale = residual_scale.contiguous()
        items = residual_scale.numel() // n
        residual_scale_bytes = residual_scale.stride(0) * residual_scale.element_size() if items > 1 else 0
    row_scale = column_scale = None
    if scales is not None:
        row_scale, column_scale = _dense_floats(scales[0]), _dense_floats(scales[1])
    gpu.launch(
        "gemm",
        element="i4" if nibbles else _ELEMENTS.get(left.dtype, "bf16"),
        packed=packed,
        left_dtype=DTYPE_CODES.get(left.dtype, 0),
        rows=m,
        columns=n,
        depth_bytes=round_up(k * left.element_size(), 16),
        left=left_rows,
        left_row_bytes=left_row_bytes,
        right=right_rows,
        right_row_bytes=right_row_bytes,
        left_tiled=left_tiled,
        right_tiled=right_tiled,
        hidden=hidden,
        hidden_row_bytes=hidden_row_bytes,
        up=up,
        up_row_bytes=up_row_bytes,
        rank_bytes=round_up(2 * rank, 16),
        items=items,
        residual_scale_bytes=residual_scale_bytes,
        out=out,
        dtype=DTYPE_CODES.get(out.dtype, 0),  # int32 moves as fp32 does
        row_scale=row_scale,
        scale_each_row=row_scale is not None and row_scale.numel() > 1,
        column_scale=column_scale,
        scale_each_column=column_scale is not None and column_scale.numel() > 1,
        bias=None if bias is None else bias.contiguous(),
        bias_dtype=0 if bias is None else DTYPE_CODES[bias.dtype],
        residual=None if residual is None else residual.contiguous(),
        residual_scale=residual_scale,
        residual_scale_dtype=0 if residual_scale is None else DTYPE_CODES[residual_scale.dtype],
        tile=forced_tile if tile is None else tile,
    )
