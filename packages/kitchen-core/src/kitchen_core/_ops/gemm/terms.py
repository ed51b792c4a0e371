"""A linear's bias, residual and gate, in any shape that broadcasts to its result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._ops.common import forms
from kitchen_core._ops.common.broadcast import check_broadcasts_to, in_slabs


def fitted_terms(x: Any, *terms: Any) -> list[Any]:
    rank = x.ndim if isinstance(x, Tensor) else 0
    return [forms.within_rank(forms.as_float(term), rank) for term in terms]


def check_output_terms(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    bias: Tensor | None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> None:
    checks.one_of(name, "out_dtype", dtype, FLOATS)
    if bias is not None:
        check_broadcasts_to(name, "bias", bias, shape, device)
        if tuple(bias.shape[-1:]) != tuple(shape[-1:]):
            checks.refuse(name, "bias", f"of shape {tuple(bias.shape)}", f"of shape ({shape[-1]},)")
    if residual is not None:
        check_broadcasts_to(name, "residual", residual, shape, device)
        # comfy-kitchen's functions have no residual without its scale.
        if residual_scale is not None or name not in ("int8_gemm", "packed_gemv"):
            check_broadcasts_to(name, "residual_scale", residual_scale, shape, device)
    elif residual_scale is not None:
        checks.refuse(name, "residual_scale", "given", "None when there is no residual")


def _is_vector(term: Tensor | None, n: int) -> bool:
    return term is None or term.numel() == term.shape[-1:].numel() == n


def are_fused(out: Tensor, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None) -> bool:
    """Whether a product takes these terms itself: vectors of N, and a residual like its output.

    Each batch item may have a gate of its own.
    """
    n = out.shape[-1]
    is_like_out = residual is None or (residual.dtype == out.dtype and residual.numel() == out.numel())
    by_item = gate is not None and out.ndim > 2 and gate.shape == (len(out), *[1] * (out.ndim - 2), n)
    return is_like_out and _is_vector(bias, n) and (by_item or _is_vector(gate, n))


def with_any_terms(
    product: Callable[..., None],
    out: Tensor,
    left: Tensor,
    right: Any,
    scales: Any = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> None:
    """out = residual + (left right^T * scales + hidden up^T + bias) * gate.

    `right` is (N, K), and `low_rank` is (hidden, up). `product` takes the same, if they `are_fused`.
    """
    if are_fused(out, bias, residual, gate):
        product(out, left, right, scales, bias, residual, gate, low_rank)
        return
    terms = scales and scales[0], low_rank and low_rank[0], bias, residual, gate
    operands = (out.new_zeros(()) if term is None else term for term in terms)
    for part, rows, row_scales, hidden, biases, residuals, gates in in_slabs(out, left, *operands):
        sums = torch.empty_like(part, dtype=torch.float32, memory_format=torch.contiguous_format)
        own_scales, own_rank = scales and (row_scales, scales[1]), low_rank and (hidden, low_rank[1])
        product(sums, rows, right, own_scales, None, None, None, own_rank)
        sums += biases
        sums = sums if gate is None else sums.mul_(gates)
        part.copy_(sums if residual is None else sums.add_(residuals))
