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
        check_broadcasts_to(name, "residual_scale", residual_scale, shape, device)
    elif residual_scale is not None:
        checks.refuse(name, "residual_scale", "given", "None when there is no residual")


def _is_vector(term: Tensor | None, n: int) -> bool:
    return term is None or term.numel() == term.shape[-1:].numel() == n


def _item(term: Tensor | None, out: Tensor, index: int) -> Tensor | None:
    return term if term is None or term.ndim < out.ndim else term[index % len(term)]


def with_any_terms(
    product: Callable[..., None],
    out: Tensor,
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> None:
    """out = residual + (left right^T * scales + bias) * gate. `right` is (N, K).

    `product` takes these arguments too, but only vectors of N, and a residual like its output.
    """
    n = out.shape[-1]
    is_like_out = residual is None or (residual.dtype == out.dtype and residual.numel() == out.numel())
    if is_like_out and _is_vector(bias, n) and _is_vector(gate, n):
        product(out, left, right, scales, bias, residual, gate)
    elif is_like_out and gate is not None and gate.ndim == out.ndim > 2 and gate.numel() == len(out) * n > n:
        # Each batch item has its own gate.
        for index, part in enumerate(out):
            terms = (_item(term, out, index) for term in (bias, residual, gate))
            with_any_terms(
                product, part, left[index], right, scales and (scales[0][index], scales[1]), *terms
            )
    else:
        zero = out.new_zeros(())
        operands = (zero if term is None else term for term in (scales and scales[0], bias, residual, gate))
        for part, rows, row_scales, biases, residuals, gates in in_slabs(out, left, *operands):
            sums = torch.empty_like(part, dtype=torch.float32, memory_format=torch.contiguous_format)
            product(sums, rows, right, scales and (row_scales, scales[1]), None, None, None)
            sums += biases
            part.copy_(sums if residual is None else sums.mul_(gates).add_(residuals))
