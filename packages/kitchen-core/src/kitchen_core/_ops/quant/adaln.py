"""Norms over the last axis, fused with the modulation or gated residual that follows them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import draws, forms
from kitchen_core._ops.common.broadcast import check_broadcasts, in_slabs
from kitchen_core._ops.common.codes import check_rows, finite_or_nan


def _check_adaln(name: str, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> None:
    check_rows(name, "x", x, FLOATS)
    check_broadcasts(name, "scale", scale, x)
    check_broadcasts(name, "shift", shift, x)
    checks.finite(name, "eps", eps, at_least=0)


def _check_gated_residual(
    name: str, activation: Tensor, norm_weight: Tensor, residual: Tensor, gate: Tensor, eps: float
) -> None:
    check_rows(name, "activation", activation, FLOATS)
    check_broadcasts(name, "norm_weight", norm_weight, activation)
    check_broadcasts(name, "residual", residual, activation)
    checks.tensor(name, "residual", residual, (activation.dtype,))
    check_broadcasts(name, "gate", gate, activation)
    checks.finite(name, "eps", eps, at_least=0)


def _output(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _normalized(x: Tensor, eps: float, *, centre: bool = False) -> Tensor:
    # Contiguous, so that the sums of a view take the same order.
    x = x.float().contiguous()
    if centre:
        x = x - x.mean(-1, keepdim=True)
    # An infinite mean square would turn the rest of its row into zeros.
    return x * (finite_or_nan(x.square().mean(-1, keepdim=True)) + eps).rsqrt()


def _adaln(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor, eps: float, *, centre: bool = True) -> None:
    for part, rows, scales, shifts in in_slabs(out, x, scale, shift):
        part.copy_(_normalized(rows, eps, centre=centre) * (1 + scales.float()) + shifts.float())


def _rms_adaln(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> None:
    _adaln(out, x, scale, shift, eps, centre=False)


def _gated_residual(
    out: Tensor, activation: Tensor, norm_weight: Tensor, residual: Tensor, gate: Tensor, eps: float
) -> None:
    for part, rows, weights, residuals, gates in in_slabs(out, activation, norm_weight, residual, gate):
        part.copy_(_normalized(rows, eps) * weights.float() * gates.float() + residuals.float())


def _adaln_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 2, 2, 320).bfloat16()
    scale, shift = draws.normal(generator, 2, 2, 1, 320).bfloat16()
    yield Sample("by batch", (x, scale, shift, 1e-6), 1e-3)
    yield Sample("ragged", (x[..., 1:], scale[..., 1:], shift[..., 1:], 1e-6), 1e-3)


def _gated_residual_samples(generator: torch.Generator) -> Iterator[Sample]:
    x, residual = draws.normal(generator, 2, 3, 320).bfloat16()
    weight, gate = draws.normal(generator, 2, 320).bfloat16()
    yield Sample("shared gate", (x, weight, residual, gate, 1e-5), 1e-3)
    yield Sample("ragged", (x[..., 1:], weight[1:], residual[..., 1:], gate[1:], 1e-5), 1e-3)


_ADALN_SIGNATURE = "(Tensor x, Tensor scale, Tensor shift, float eps) -> Tensor"
ADALN = Op(f"adaln{_ADALN_SIGNATURE}", "kitchen-quant", _check_adaln, _output, _adaln, _adaln_samples)
RMS_ADALN = Op(
    f"rms_adaln{_ADALN_SIGNATURE}", "kitchen-quant", _check_adaln, _output, _rms_adaln, _adaln_samples
)
RMS_GATED_RESIDUAL = Op(
    "rms_gated_residual(Tensor activation, Tensor norm_weight, Tensor residual, Tensor gate, float eps) "
    "-> Tensor",
    "kitchen-quant",
    _check_gated_residual,
    _output,
    _gated_residual,
    _gated_residual_samples,
)


@public(ADALN, peer_keeps_layout=True)
def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """layer_norm(x) * (1 + scale) + shift, in fp32, rounded once to x's dtype. Both broadcast to x."""
    return replayed(ADALN, x, scale, shift, forms.number(eps))


@public(RMS_ADALN, peer_keeps_layout=True)
def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float | None = 1e-6) -> Tensor:
    """rms_norm(x) * (1 + scale) + shift, in fp32, rounded once to x's dtype. Both broadcast to x."""
    return replayed(RMS_ADALN, x, scale, shift, forms.rms_eps(eps))


@public(RMS_GATED_RESIDUAL)
def rms_gated_residual(
    activation: Tensor, norm_weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float | None = 1e-5
) -> Tensor:
    """residual + gate * rms_norm(activation) * norm_weight, in fp32, rounded once.

    The other tensors broadcast to `activation`. The result has the dtype of `residual + activation`.
    """
    dtype, other = getattr(activation, "dtype", None), getattr(residual, "dtype", None)
    if dtype != other and dtype in FLOATS and other in FLOATS:
        activation, residual = activation.float(), residual.float()
    weight = forms.norm_weight(norm_weight, activation)
    return replayed(RMS_GATED_RESIDUAL, activation, weight, residual, gate, forms.rms_eps(eps))
