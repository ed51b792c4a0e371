"""INT8 linear layers: the activation quantizer, then the GEMM. Each half finds its own backend."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.problem import Described
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws, forms, tiles
from kitchen_core._ops.gemm import products
from kitchen_core._ops.gemm.terms import check_output_terms, fitted_terms
from kitchen_core._ops.quant.activation import NORMS, QUANTIZE_ACTIVATION, Activation, check_has_weight

_INT8, _BF16 = (torch.int8,), (torch.bfloat16,)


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
    if weight_tiled and (n % tiles.ROWS or depth % tiles.DEPTH):
        allowed = f"a multiple of ({tiles.ROWS}, {tiles.DEPTH}) when weight_tiled is set"
        checks.refuse(name, "weight", f"of shape {tuple(weight.shape)}", allowed)
    products.check_scale(name, "weight_scale", weight_scale, n, device)
    check_output_terms(name, (*x.shape[:-1], n), out_dtype, device, bias, residual, residual_scale)


def _check(name: str, q: Tensor, scale: Tensor, *rest: Any) -> None:
    *layer, q_tiled, hidden, up = rest
    codes.check_rows(name, "q", q, _INT8)
    checks.tensor(name, "scale", scale, (torch.float32,), shape=(*q.shape[:-1], 1), device=q.device)
    _check_layer(name, q, q.shape[-1], *layer)
    if q_tiled and (q.shape[-1] % tiles.DEPTH or not q.is_contiguous()):
        allowed = f"contiguous and a multiple of {tiles.DEPTH} wide, since it is tiled"
        checks.refuse(name, "q", f"of shape {tuple(q.shape)}", allowed)
    if hidden is not None or up is not None:
        checks.tensor(name, "hidden", hidden, _BF16, ndim=q.ndim, device=q.device)
        rank = max(1, hidden.shape[-1])
        checks.tensor(name, "hidden", hidden, _BF16, shape=(*q.shape[:-1], rank))
        checks.tensor(name, "up", up, _BF16, shape=(len(layer[0]), rank), device=q.device)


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
    q_tiled: bool,
    hidden: Tensor | None,
    up: Tensor | None,
) -> None:
    q, weight = tiles.untiled(q) if q_tiled else q, tiles.untiled(weight) if weight_tiled else weight
    low_rank = None if hidden is None or up is None else (hidden, up)
    products.reference(out, q, weight, (scale, weight_scale), bias, residual, residual_scale, low_rank)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    def sample(
        label: str, m: int, k: int, n: int, dtype: torch.dtype, rank: int = 0, gated: bool = False
    ) -> Sample:
        q, weight = (torch.randint(-127, 128, (r, k), generator=generator, dtype=torch.int8) for r in (m, n))
        scale = draws.uniform(generator, m, 1) / 127 / k**0.5
        weight_scale, bias, gate = draws.uniform(generator, 3, n)
        terms = (draws.normal(generator, m, n).to(dtype), gate) if gated else (None, None)
        low_rank = (draws.normal(generator, r, rank).bfloat16() if rank else None for r in (m, n))
        args = (q, scale, weight, weight_scale, bias, dtype, *terms, False, k % tiles.DEPTH == 0, *low_rank)
        return Sample(label, args, 1e-6 if dtype == torch.float32 else 1e-3)

    yield sample("bias", 37, 272, 40, torch.bfloat16)
    yield sample("one row", 1, 528, 40, torch.float32)
    yield sample("low rank", 20, 128, 32, torch.bfloat16, rank=24, gated=True)


def _problem(q: Tensor, _scale: Tensor, weight: Tensor, *_: object) -> Described:
    return products.problem(q, *weight.shape)


INT8_GEMM = Op(
    "int8_gemm(Tensor q, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "ScalarType out_dtype, Tensor? residual, Tensor? residual_scale, bool weight_tiled, bool q_tiled, "
    "Tensor? hidden, Tensor? up) -> Tensor",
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
    eps = norm_eps if input_act in NORMS else 0.0
    group_size = group_size if convrot else 1
    quantizer = Activation(x, input_act, forms.as_float(norm_weight), eps, modulation_scale, group_size)
    dtype = (
        torch.bfloat16 if out_dtype is None else torch.float32 if out_dtype is torch.float64 else out_dtype
    )
    if isinstance(bias, Tensor) and bias.shape[1:] == (1,):
        bias = bias.squeeze(1)  # A column, like `weight_scale`.
    bias, residual, residual_scale = fitted_terms(x, bias, residual, residual_scale)
    layer = (weight, weight_scale, bias, dtype, residual, residual_scale, bool(weight_tiled))
    QUANTIZE_ACTIVATION.check(name, *quantizer)
    check_has_weight(name, quantizer)
    _check_layer(name, x, quantizer.width, *layer)
    tiled = tiles.suit(x, quantizer.width)
    q, scale = QUANTIZE_ACTIVATION.prechecked(*quantizer._replace(tiled=tiled))
    out = INT8_GEMM.prechecked(q, scale, *layer, tiled, None, None)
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
    `input_act` is "gelu_tanh", "swiglu", "geglu", "situ", "rms_norm" or "layer_norm". The result is bf16
    unless `out_dtype` says otherwise, whatever x is.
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
