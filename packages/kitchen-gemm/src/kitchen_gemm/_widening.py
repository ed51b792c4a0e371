"""Copies an operand to twice its width, for a GPU that has no instruction for it."""

import torch
from torch import Tensor

from kitchen_core._sdk import Gpu, round_up, scratch
from kitchen_gemm._gemm import aligned_rows

# `Narrow` in gemm_args.h. Any other bytes are signed nibbles.
_FORMATS = {torch.float8_e4m3fn: 0, torch.float8_e5m2: 1}


def widened(gpu: Gpu, codes: Tensor) -> Tensor:
    """Nibbles as INT8, or FP8 as fp16: in the FP8 kernels' own order, so the sums have the same bits."""
    rows, depth = codes.shape
    source, row_bytes = aligned_rows(codes, rows, depth)
    depth = round_up(depth, 16)
    out = scratch(codes, 2 * rows * depth)
    gpu.launch("widen", source, rows, row_bytes, depth, _FORMATS.get(codes.dtype, 2), out, 2 * depth)
    return (
        out.view(torch.float16).view(rows, depth)
        if codes.dtype in _FORMATS
        else out.view(torch.int8).view(rows, 2 * depth)
    )
