"""INT8 linear layers: the activation quantizer, then the GEMM. Each half finds its own backend."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.problem import Described
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws, forms
from kitchen_core._ops.gemm import products
from kitchen_core._ops.gemm.terms import check_output_terms, fitted_terms
from kitchen_core._ops.quant.activation import QUANTIZE_ACTIVATION, activated_width

_INT8 = (torch.int8,)
_TILE_ROWS, _TILE_DEPTH = 256, 64


def _check_layer(
    name: str,
    x: Tensor,
    depth: int,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    weight_tiled: bool,
) -> None:
    device = x.device
    checks.tensor(name, "weight", weight, _INT8, ndim=2, device=device)
    products.check_depth(name, "weight", weight, 1, depth)
    n = weight.shape[0]
    if weight_tiled and (n % _TILE_ROWS or depth % _TILE_DEPTH):
        allowed = f"a multiple of ({_TILE_ROWS}, {_TILE_DEPTH}) when weight_tiled is set"
        checks.refuse(name, "weight", f"of shape {tuple(weight.shape)}", allowed)
    products.check_scale(name, "weight_scale", weight_scale, n, device)
    check_output_terms(name, (*x.shape[:-1], n), out_dtype, device, bias, residual, residual_scale)


def _check(name: str, q: Tensor, scale: Tensor, *layer: object) -> None:
    codes.check_rows(name, "q", q, _INT8)
    checks.tensor(name, "scale", scale, (torch.float32,), shape=(*q.shape[:-1], 1), device=q.device)
    _check_layer(name, q, q.shape[-1], *layer)  # type: ignore[arg-type]


def _outputs(
    q: Tensor,
    _scale: Tensor,
    weight: Tensor,
    _weight_scale: Tensor,
    _bias: object,
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    return q.new_empty((*q.shape[:-1], weight.shape[0]), dtype=dtype)


def _reference(
    out: Tensor,
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    _out_dtype: torch.dtype,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    weight_tiled: bool,
) -> None:
    if weight_tiled:
        n, k = weight.shape
        tiles = weight.reshape(n // _TILE_ROWS, k // _TILE_DEPTH, _TILE_ROWS, _TILE_DEPTH)
        weight = tiles.transpose(1, 2).reshape(n, k)
    products.reference(out, q, weight, (scale, weight_scale), bias, residual, residual_scale)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    q = torch.randint(-127, 128, (37, 528), generator=generator, dtype=torch.int8)
    weight = torch.randint(-127, 128, (40, 528), generator=generator, dtype=torch.int8)
    scale = draws.uniform(generator, 37, 1) / 127
    weight_scale, bias = draws.uniform(generator, 2, 40)
    yield Sample("bias", (q, scale, weight, weight_scale, bias, torch.bfloat16, None, None, False), 1e-3)
    yield Sample(
        "one row", (q[:1], scale[:1], weight, weight_scale, None, torch.float32, None, None, False), 1e-6
    )


def _problem(q: Tensor, _scale: Tensor, weight: Tensor, *_: object) -> Described:
    return products.problem(q, *weight.shape)


INT8_GEMM = Op(
    "int8_gemm(Tensor q, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "ScalarType out_dtype, Tensor? residual, Tensor? residual_scale, bool weight_tiled) -> Tensor",
    "kitchen-gemm",
    _check,
    _outputs,
    _reference,
    _samples,
    _problem,
)


def _linear(
    name: str,
    x: Tensor,
    input_act: str,
    norm_weight: Tensor | None,
    norm_eps: float,
    modulation_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    convrot: bool,
    group_size: int,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    weight_tiled: bool = False,
) -> Tensor:
    if convrot and group_size == 1:
        checks.refuse(name, "convrot_groupsize", 1, "a power of 4 of at least 4")
    eps = norm_eps if input_act == "rms_norm" else 0.0
    quantizer = (
        x,
        input_act,
        forms.as_float(norm_weight),
        eps,
        modulation_scale,
        group_size if convrot else 1,
    )
    dtype = (
        torch.bfloat16 if out_dtype is None else torch.float32 if out_dtype is torch.float64 else out_dtype
    )
    if isinstance(bias, Tensor) and bias.shape[1:] == (1,):
        bias = bias.squeeze(1)  # A column, like `weight_scale`.
    bias, residual, residual_scale = fitted_terms(x, bias, residual, residual_scale)
    layer = (weight, weight_scale, bias, dtype, residual, residual_scale, bool(weight_tiled))
    QUANTIZE_ACTIVATION.check(name, *quantizer)
    _check_layer(name, x, activated_width(x, input_act), *layer)
    out = INT8_GEMM.prechecked(*QUANTIZE_ACTIVATION.prechecked(*quantizer), *layer)
    return out.double() if out_dtype is torch.float64 else out


@public(INT8_GEMM, aliases={"int8_linear_tiled_weight": {"weight_tiled": True}})
def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float | None = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    weight_tiled: bool = False,
) -> Tensor:
    """residual + (act(x) weight^T + bias) * residual_scale, with act(x) quantized to INT8 by rows.

    `weight` is int8 (N, K), already rotated if `convrot` is set, and `weight_scale` has 1 or N elements.
    `input_act` is "gelu_tanh", "swiglu", "situ" or "rms_norm". The result is bf16 unless `out_dtype` says
    otherwise, whatever x is.
    """
    activation = (
        "none" if input_act is None else input_act,
        input_act_weight,
        forms.rms_eps(input_act_eps),
        None,
    )
    return replayed(
        _linear, "int8_linear", x, *activation, weight, weight_scale, bias, out_dtype, convrot,
        convrot_groupsize, residual, residual_scale, weight_tiled,
    )  # fmt: skip


@public(INT8_GEMM)
def int8_linear_modulated(
    x: Tensor,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Tensor:
    """`int8_linear` of x * (1 + modulation_scale). All rows share the K elements of the scale."""
    name = "int8_linear_modulated"
    checks.tensor(name, "modulation_scale", modulation_scale, FLOATS)
    activation = ("none", None, 0.0, modulation_scale)
    return replayed(
        _linear, name, x, *activation, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize
    )


@public(INT8_GEMM)
def int8_linear_rms_modulated(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_eps: float | None,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Tensor:
    """`int8_linear` of rms_norm(x) * norm_weight * (1 + modulation_scale)."""
    name = "int8_linear_rms_modulated"
    checks.tensor(name, "modulation_scale", modulation_scale, FLOATS)
    activation = ("rms_norm", forms.norm_weight(norm_weight, x), forms.rms_eps(norm_eps), modulation_scale)
    return replayed(
        _linear, name, x, *activation, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize
    )
