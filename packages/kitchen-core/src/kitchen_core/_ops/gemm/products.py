"""What the matrix products share: the checks of their operands, and their reference."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.problem import Described
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.gemm.terms import with_any_terms

# 128 * 128 * K must fit in int32.
MAX_INT8_DEPTH = 131071
# Up to this depth a sum of INT8 products is exact in fp32, so no integer GEMM is needed.
_EXACT_DEPTH = 1024


def check_depth(name: str, argument: str, matrix: Tensor, axis: int, depth: int) -> None:
    if matrix.shape[axis] != depth:
        checks.refuse(name, argument, f"of shape {tuple(matrix.shape)}", f"K = {depth} long on axis {axis}")
    if depth > MAX_INT8_DEPTH and matrix.dtype == torch.int8:
        allowed = f"at most K = {MAX_INT8_DEPTH} long on axis {axis}, or its sums could overflow int32"
        checks.refuse(name, argument, f"of shape {tuple(matrix.shape)}", allowed)


def check_scale(name: str, argument: str, scale: Any, count: int, device: torch.device) -> None:
    checks.tensor(name, argument, scale, FLOATS, device=device)
    if scale.numel() != count and scale.numel() != 1:
        checks.refuse(name, argument, f"of shape {tuple(scale.shape)}", f"of 1 or {count} elements")


def problem(left: Tensor, n: int, k: int, *more: str) -> Described:
    return (k, n, *more), (left.shape[:-1].numel(),)


def _sums(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.int8:
        return _dense_float(left) @ _dense_float(right).T
    sums = left.new_zeros((left.shape[0], right.shape[0]), dtype=torch.int32)
    for a, b in zip(left.split(_EXACT_DEPTH, 1), right.split(_EXACT_DEPTH, 1), strict=True):
        sums += (a.float() @ b.float().T).int()
    return sums


def _dense_float(matrix: Tensor) -> Tensor:
    """A fresh copy: a BLAS may add in another order for other strides or alignment."""
    return matrix.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _fused_reference(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> None:
    n, k = right.shape
    out = out.view(-1, n)
    m = out.shape[0]
    gates = None if residual_scale is None else residual_scale.reshape(-1, n)
    left = left.reshape(m, k)
    residual = None if residual is None else residual.reshape(m, n)
    for columns in chunks(n, k):
        for rows in chunks(m, max(k, columns.stop - columns.start)):
            y = _sums(left[rows], right[columns])
            if scales is not None:
                row_scale = scales[0].reshape(-1, 1).expand(m, 1)[rows].float()
                y = y.float() * (row_scale * scales[1].reshape(-1).expand(n)[columns].float())
            if low_rank is not None:
                y += _sums(low_rank[0].reshape(m, -1)[rows], low_rank[1][columns])
            if bias is not None:
                y += bias.reshape(n)[columns]
            if gates is not None:
                items = torch.arange(rows.start, rows.stop, device=out.device) // (m // len(gates))
                y = y * gates[items, columns]
            if residual is not None:
                y = residual[rows, columns] + y
            out[rows, columns] = y


reference = partial(with_any_terms, _fused_reference)
