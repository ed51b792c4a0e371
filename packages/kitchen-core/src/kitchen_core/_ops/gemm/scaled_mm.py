"""The FP8 matrix product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOAT8S, FLOATS
from kitchen_core._base.problem import Described
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common import draws
from kitchen_core._ops.gemm import products


def _check(
    name: str,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    a_name, b_name = ("input", "weight") if name == "scaled_mm_v2" else ("a", "b")
    checks.tensor(name, a_name, a, FLOAT8S, ndim=2)
    device = a.device
    checks.tensor(name, b_name, b, FLOAT8S, ndim=2, device=device)
    products.check_depth(name, b_name, b, 0, a.shape[1])
    m, n = a.shape[0], b.shape[1]
    for argument, scale, shape in (("scale_a", scale_a, (m, 1)), ("scale_b", scale_b, (1, n))):
        checks.tensor(name, argument, scale, FLOATS, device=device)
        if scale.numel() != 1 and scale.shape != shape:
            checks.refuse(
                name, argument, f"of shape {tuple(scale.shape)}", f"one element, or of shape {shape}"
            )
    if bias is not None:
        checks.tensor(name, "bias", bias, FLOATS, shape=(n,), device=device)
    checks.one_of(name, "out_dtype", out_dtype, FLOATS)


def _outputs(a: Tensor, b: Tensor, _a: Tensor, _b: Tensor, _bias: object, out_dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


def _reference(
    out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, _: torch.dtype
) -> None:
    products.reference(out, a, b.T, (scale_a, scale_b), bias)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    a, b = draws.normal(generator, 2, 24, 272).to(torch.float8_e4m3fn)
    bias = draws.normal(generator, 24)
    terms = draws.scalar(0.5), draws.scalar(0.3), bias, torch.float32
    yield Sample("e4m3", (a, b.T, *terms), 1e-3)
    yield Sample("e4m3, to bf16", (a, b.T, *terms[:3], torch.bfloat16), 2e-3)
    yield Sample("e5m2", (a[:, :48].float().to(torch.float8_e5m2), b[:, :48].T, *terms), 1e-3)


def _problem(a: Tensor, b: Tensor, *_: object) -> Described:
    return products.problem(a, *b.T.shape) if a.dtype == b.dtype == torch.float8_e4m3fn else None


SCALED_MM_FP8 = Op(
    "scaled_mm_fp8(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype) "
    "-> Tensor",
    "kitchen-gemm",
    _check,
    _outputs,
    _reference,
    _samples,
    _problem,
)


@public(SCALED_MM_FP8)
def scaled_mm_fp8(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """(a b) * scale_a * scale_b + bias, for FP8 a (M, K) and b (K, N).

    Each scale has one element, or the shape (M, 1) for a and (1, N) for b. It is quickest when b is an
    (N, K) weight's `.T`.
    """
    return SCALED_MM_FP8(a, b, scale_a, scale_b, bias, out_dtype)


def _check_member(argument: str, member: Any, allowed: tuple[str, ...]) -> None:
    """PyTorch has these enums only from 2.10 on, so a member is known by its name."""
    if member is not None and getattr(member, "name", None) not in allowed:
        checks.refuse("scaled_mm_v2", argument, repr(member), f"None or {' or '.join(allowed)}")


@public(SCALED_MM_FP8)
def scaled_mm_v2(
    input: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_recipe_a: Any = None,
    scale_recipe_b: Any = None,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
) -> Tensor:
    """`scaled_mm_fp8` with the arguments of PyTorch's scaled matmul. With no `out_dtype` it returns FP8.

    The recipes are PyTorch's `ScalingType.TensorWise` or `RowWise`; None goes by the scale's shape.
    """
    name = "scaled_mm_v2"
    checks.one_of(name, "out_dtype", out_dtype, (None, *FLOATS, *FLOAT8S))
    args = (input, weight, scale_a, scale_b, bias, out_dtype if out_dtype in FLOATS else torch.float32)
    _check(name, *args)
    for side, scale, recipe, swizzle in (
        ("a", scale_a, scale_recipe_a, swizzle_a),
        ("b", scale_b, scale_recipe_b, swizzle_b),
    ):
        recipes = ("TensorWise", "RowWise") if scale.numel() == 1 else ("RowWise",)
        _check_member(f"scale_recipe_{side}", recipe, recipes)
        _check_member(f"swizzle_{side}", swizzle, ("NO_SWIZZLE",))
    out = SCALED_MM_FP8.prechecked(*args)
    if out_dtype in FLOATS:
        return out
    dtype = out_dtype or input.dtype
    return out.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
