"""The low-bit formats' products: of a few rows and a packed weight, of nibbles, and of scaled halves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._ops.common import codes, draws, tiles
from kitchen_core._ops.gemm import products
from kitchen_core._ops.gemm.terms import check_output_terms, with_any_terms
from kitchen_core._ops.quant import decoding
from kitchen_core._ops.quant.packed_samples import random_packed
from kitchen_core._ops.quant.packing import BYTES, PACKINGS, SCHEMA, Packed, check_packed, check_scalar

# Up to here, writing a weight out would move several times the bytes of the product.
FEW_ROWS = 8


class Gemv(NamedTuple):
    """The op's arguments before the weight's. Against integers, x is codes, with `scales` for its rows."""

    x: Tensor
    # "floats", "int8", "tiled" or "int4".
    x_form: str
    scales: Tensor | None
    weight_scales: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    residual: Tensor | None = None
    gate: Tensor | None = None


def split(args: tuple[Any, ...]) -> tuple[Gemv, Packed]:
    return Gemv(*args[:8]), Packed(*args[8:])


def _check_gemv(name: str, *args: Any) -> None:
    call, weight = split(args)
    check_packed(name, weight)
    x, (n, k) = call.x, weight.shape
    checks.one_of(
        name, "x_form", call.x_form, ("int8", "tiled", "int4") if weight.is_integer else ("floats",)
    )
    codes.check_rows(name, "x", x, BYTES if weight.is_integer else FLOATS)
    checks.tensor(name, "data", weight.data, (weight.data.dtype,), device=x.device)
    width = k // 2 if call.x_form == "int4" else k
    if x.shape[-1] != width or x.shape[:-1].numel() > FEW_ROWS:
        checks.refuse(name, "x", f"of shape {tuple(x.shape)}", f"at most {FEW_ROWS} rows of {width}")
    if weight.is_integer:
        checks.tensor(
            name, "scales", call.scales, (torch.float32,), shape=(*x.shape[:-1], 1), device=x.device
        )
        products.check_scale(name, "weight_scales", call.weight_scales, n, x.device)
    check_output_terms(name, (*x.shape[:-1], n), call.dtype, x.device, call.bias, call.residual, call.gate)


def _unpacked(nibbles: Tensor) -> Tensor:
    rows = nibbles.reshape(nibbles.shape[:-1].numel(), nibbles.shape[-1])
    out = rows.new_empty((len(rows), 2 * rows.shape[1]), dtype=torch.int8)
    for part, values in decoding.in_parts(Packed(rows, "int4")):
        out[part] = values
    return out.view(*nibbles.shape[:-1], out.shape[1])


def _product_in_parts(out: Tensor, x: Tensor, weight: Packed, scales: Any, *terms: Any) -> None:
    for rows, values in decoding.in_parts(weight) if weight.shape[1] else [(slice(None), weight.data)]:
        part = torch.empty_like(out[..., rows], memory_format=torch.contiguous_format)
        own = scales and (scales[0], scales[1].reshape(-1).expand(weight.shape[0])[rows])
        products.reference(
            part, x, values, own, *(None if term is None else term[..., rows] for term in terms[:3])
        )
        out[..., rows] = part


def _gemv(out: Tensor, *args: Any) -> None:
    call, weight = split(args)
    x = (
        _unpacked(call.x)
        if call.x_form == "int4"
        else tiles.untiled(call.x)
        if call.x_form == "tiled"
        else call.x
    )
    scales = (call.scales, call.weight_scales) if weight.is_integer else None
    with_any_terms(_product_in_parts, out, x, weight, scales, call.bias, call.residual, call.gate)


def _gemv_samples(generator: torch.Generator) -> Iterator[Sample]:
    x, bias = draws.normal(generator, 3, 256), draws.normal(generator, 5)
    scales = draws.uniform(generator, 3, 1), draws.uniform(generator, 5) / 1e4
    for packing in PACKINGS:
        weight = random_packed(generator, packing, 5, 256)
        if not weight.is_integer:
            yield Sample(
                packing, (*Gemv(x.bfloat16(), "floats", None, None, bias, torch.float32), *weight), 1e-5
            )
            continue
        q, form = (x[:, :128].mul(40).char(), "int4") if packing == "int4" else (x.mul(30).char(), "tiled")
        yield Sample(packing, (*Gemv(q, form, *scales, bias, torch.float32), *weight), 1e-6)


PACKED_GEMV = Op(
    "packed_gemv(Tensor x, str x_form, Tensor? x_scales, Tensor? weight_scales, Tensor? bias, "
    f"ScalarType out_dtype, Tensor? residual, Tensor? residual_scale, {SCHEMA}) -> Tensor",
    "kitchen-gemm",
    _check_gemv,
    lambda *args: args[0].new_empty((*args[0].shape[:-1], args[8].shape[0]), dtype=args[5]),
    _gemv,
    _gemv_samples,
)


def _check_int4(
    name: str, q: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Any, dtype: torch.dtype
) -> None:
    codes.check_rows(name, "q", q, BYTES)
    checks.tensor(name, "scales", scales, (torch.float32,), shape=(*q.shape[:-1], 1), device=q.device)
    checks.tensor(name, "weight", weight, BYTES, ndim=2, device=q.device)
    products.check_depth(name, "weight", weight, 1, q.shape[-1])
    products.check_scale(name, "weight_scales", weight_scales, len(weight), q.device)
    check_output_terms(name, (*q.shape[:-1], len(weight)), dtype, q.device, bias)


def _int4(
    out: Tensor, q: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Any, _: Any
) -> None:
    products.reference(out, _unpacked(q), _unpacked(weight), (scales, weight_scales), bias)


def _int4_samples(generator: torch.Generator) -> Iterator[Sample]:
    q, weight = (random_packed(generator, "int4", rows, 320).data for rows in (37, 40))
    scales, (weight_scales, bias) = draws.uniform(generator, 37, 1) / 100, draws.uniform(generator, 2, 40)
    yield Sample("bias", (q, scales, weight, weight_scales, bias, torch.bfloat16), 1e-3)


INT4_GEMM = Op(
    "int4_gemm(Tensor q, Tensor scales, Tensor weight, Tensor weight_scales, Tensor? bias, "
    "ScalarType out_dtype) -> Tensor",
    "kitchen-gemm",
    _check_int4,
    lambda q, _, weight, *rest: q.new_empty((*q.shape[:-1], weight.shape[0]), dtype=rest[-1]),
    _int4,
    _int4_samples,
)


def _check_halves(name: str, a: Tensor, b: Tensor, scale: Tensor, bias: Any, dtype: torch.dtype) -> None:
    checks.tensor(name, "a", a, (torch.float16, torch.bfloat16), ndim=2)
    checks.tensor(name, "b", b, (a.dtype,), ndim=2, device=a.device)
    products.check_depth(name, "b", b, 1, a.shape[1])
    check_scalar(name, "scale", scale, a.device)
    check_output_terms(name, (len(a), len(b)), dtype, a.device, bias)


def _halves(out: Tensor, a: Tensor, b: Tensor, scale: Tensor, bias: Any, _dtype: torch.dtype) -> None:
    products.reference(out, a, b, (scale, torch.ones_like(scale)), bias)


def _halves_samples(generator: torch.Generator) -> Iterator[Sample]:
    a, b = draws.normal(generator, 2, 24, 136).bfloat16()
    yield Sample("bias", (a, b, draws.scalar(0.1), draws.normal(generator, 24), torch.float32), 1e-5)


# a b^T * scale + bias, rounded once to any float type.
SCALED_HALVES = Op(
    "scaled_mm_halves(Tensor a, Tensor b, Tensor scale, Tensor? bias, ScalarType out_dtype) -> Tensor",
    "kitchen-gemm",
    _check_halves,
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[0]), dtype=rest[-1]),
    _halves,
    _halves_samples,
)
