"""The 16-bit linear layer, with a fused scaled residual."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS, dtype_name
from kitchen_core._base.problem import Described
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws, forms
from kitchen_core._ops.gemm import products
from kitchen_core._ops.gemm.terms import check_output_terms, fitted_terms


def _check(name: str, x: Tensor, weight: Tensor, *terms: Tensor | None) -> None:
    codes.check_rows(name, "x", x, FLOATS)
    checks.tensor(name, "weight", weight, (x.dtype,), ndim=2, device=x.device)
    products.check_depth(name, "weight", weight, 1, x.shape[-1])
    check_output_terms(name, (*x.shape[:-1], weight.shape[0]), x.dtype, x.device, *terms)


def _outputs(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def is_plain_linear(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    """Whether one PyTorch GEMM does the whole op with a single rounding."""
    return residual is None and (bias is None or (bias.dtype == x.dtype and bias.ndim == 1))


def _reference(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None
) -> None:
    if not (x.is_cuda and is_plain_linear(x, bias, residual)):
        products.reference(out, x, weight, None, bias, residual, scale)
        return
    out = out.view(-1, weight.shape[0])
    x = x.reshape(out.shape[0], weight.shape[1])
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype in (torch.float16, torch.bfloat16):
        x, weight = draws.normal(generator, 2, 24, 136).to(dtype)
        residual = draws.normal(generator, 24, 24).to(dtype)
        bias, scale = draws.normal(generator, 2, 24)
        yield Sample(str(dtype), (x, weight, bias, residual, scale), 2e-3)


def _problem(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, _scale: object
) -> Described:
    """With other terms, PyTorch is no rival."""
    return (
        products.problem(x, *weight.shape, dtype_name(x.dtype))
        if is_plain_linear(x, bias, residual)
        else None
    )


FP16_LINEAR = Op(
    "fp16_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? residual_scale) -> Tensor",
    "kitchen-gemm",
    _check,
    _outputs,
    _reference,
    _samples,
    _problem,
)


@public(FP16_LINEAR)
def fp16_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """residual + (x weight^T + bias) * residual_scale in fp16 or bf16, summed in fp32. `weight` is (N, K)."""
    x, weight = forms.autocast(x, weight)
    terms = fitted_terms(x, bias, residual, residual_scale)
    if getattr(x, "dtype", None) == getattr(weight, "dtype", None) == torch.float64:
        return FP16_LINEAR(x.float(), weight.float(), *terms).double()
    return replayed(FP16_LINEAR, x, weight, *terms)
