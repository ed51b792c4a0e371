"""The first half of an INT8 linear: norm or activation, modulation, rotation and rowwise quantization."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws, forms, tiles
from kitchen_core._ops.common.broadcast import check_broadcasts_to, in_slabs

ACTIVATIONS = ("none", "gelu_tanh", "swiglu", "situ", "rms_norm", "geglu", "layer_norm")
GATED = ("swiglu", "situ", "geglu")
NORMS = ("rms_norm", "layer_norm")
# A lead, and what follows it, are multiples of this wide.
LEAD_UNIT = 256


class Activation(NamedTuple):
    """The op's arguments. It quantizes Rot(cat(lead, act(x) * weight * (1 + modulation) + shift))."""

    x: Tensor
    act: str = "none"
    weight: Tensor | None = None
    eps: float = 0.0
    modulation: Tensor | None = None
    group_size: int = 1
    shift: Tensor | None = None
    # The second operand of a gated activation, in place of x's second half.
    partner: Tensor | None = None
    lead: Tensor | None = None
    # The codes are stored as `tiles` says.
    tiled: bool = False

    @property
    def width(self) -> int:
        """K: the width of the result."""
        own = self.x.shape[-1] // 2 if self.act in GATED and self.partner is None else self.x.shape[-1]
        return own if self.lead is None else own + self.lead.shape[-1]

    @property
    def normalizes_first(self) -> bool:
        """Otherwise an RMS norm only multiplies each row by a number, which changes its scale and no code."""
        return self.act == "layer_norm" or (
            self.act == "rms_norm" and (self.shift is not None or self.weight is None)
        )


def _check_vector(name: str, argument: str, vector: Tensor, x: Tensor, width: int) -> None:
    checks.tensor(name, argument, vector, FLOATS, device=x.device)
    if vector.numel() != width:
        checks.refuse(name, argument, f"of shape {tuple(vector.shape)}", f"of K = {width} elements")


def _check(name: str, *args: Any) -> None:
    x, act, weight, eps, modulation, group_size, shift, partner, lead, tiled = call = Activation(*args)
    codes.check_rows(name, "x", x, FLOATS)
    checks.one_of(name, "input_act", act, ACTIVATIONS)
    if partner is not None:
        checks.one_of(name, "input_act", act, GATED)
        checks.tensor(name, "partner", partner, (x.dtype,), shape=x.shape, device=x.device)
    elif act in GATED and x.shape[-1] % 2:
        checks.refuse(name, "x", f"of shape {tuple(x.shape)}", f"of even width for {act!r}")
    if lead is not None:
        _check_lead(name, call, lead)
    width = call.width
    weight_name, eps_name = (
        ("norm_weight", "norm_eps") if name.endswith("modulated") else ("input_act_weight", "input_act_eps")
    )
    if weight is not None:
        if act not in NORMS:
            checks.refuse(name, weight_name, "given", f"None when input_act is {act!r}")
        _check_vector(name, weight_name, weight, x, width)
    checks.finite(name, eps_name, eps, at_least=0)
    full = (*x.shape[:-1], width)
    if isinstance(modulation, Tensor) and modulation.shape[-1:] == (width,) and modulation.numel() > width:
        check_broadcasts_to(name, "modulation_scale", modulation, full, x.device)
    elif modulation is not None:
        _check_vector(name, "modulation_scale", modulation, x, width)
    if shift is not None:
        checks.one_of(name, "input_act", act, NORMS)
        check_broadcasts_to(name, "shift", shift, full, x.device)
    argument = "convrot_groupsize" if name.startswith("int8_linear") else "group_size"
    codes.check_group_size(name, argument, group_size, width, smallest=1)
    if tiled and width % tiles.DEPTH:
        checks.refuse(name, "x", f"of shape {tuple(x.shape)}", f"a multiple of {tiles.DEPTH} wide, for tiles")


def _check_lead(name: str, call: Activation, lead: Tensor) -> None:
    x = call.x
    checks.tensor(name, "lead", lead, (x.dtype,), ndim=x.ndim, device=x.device)
    checks.one_of(name, "input_act", call.act, ("gelu_tanh", *GATED))
    checks.one_of(name, "modulation_scale", call.modulation is None, (True,))
    if lead.shape[:-1] != x.shape[:-1] or lead.shape[-1] % LEAD_UNIT or call.width % LEAD_UNIT:
        allowed = f"of x's rows, and like x a multiple of {LEAD_UNIT} wide"
        checks.refuse(name, "lead", f"of shape {tuple(lead.shape)}", allowed)


def check_has_weight(name: str, call: Activation) -> None:
    """comfy-kitchen's functions have no RMS norm without one."""
    if call.act == "rms_norm" and call.weight is None:
        checks.refuse(name, "input_act_weight", None, f"a tensor of K = {call.width} elements for 'rms_norm'")


def _outputs(*args: Any) -> tuple[Tensor, Tensor]:
    return codes.row_outputs(args[0], Activation(*args).width)


def _activate(x: Tensor, act: str, partner: Tensor | None) -> Tensor:
    if act == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        return x * torch.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if act not in GATED:
        return x
    left, right = x.tensor_split(2, dim=-1) if partner is None else (x, partner)
    if act == "swiglu":
        return functional.silu(left) * right
    if act == "geglu":
        return left * torch.special.ndtr(left) * right
    # tanh would hide an infinity.
    left, right = codes.finite_or_nan(left), codes.finite_or_nan(right)
    return 100 * torch.tanh(left / 25) * torch.tanh(right / 4) * torch.sigmoid(right)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (codes.finite_or_nan(x.square().mean(-1, keepdim=True)) + eps).rsqrt()


def _values(call: Activation) -> Tensor:
    """Of a call on fp32 tensors."""
    values = _activate(call.x, call.act, call.partner)
    if call.act == "layer_norm":
        values = values - values.mean(-1, keepdim=True)
    if call.normalizes_first:
        values = values * _inverse_rms(values, call.eps)
    if call.weight is not None:
        values = values * call.weight
    if call.modulation is not None:
        values = values * (1 + call.modulation)
    if call.shift is not None:
        values = values + call.shift
    return values if call.lead is None else torch.cat((call.lead, values), -1)


def _reference(outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    call, (all_codes, all_scales) = Activation(*args), outputs
    all_scales.fill_(codes.SCALE_FLOOR)
    given = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    for name in ("weight", "modulation"):
        if name in given and given[name].numel() == call.width:
            given[name] = given[name].reshape(-1)
    for q, scales, *parts in in_slabs(all_codes, all_scales, *given.values()):
        floats: dict[str, Any] = {n: t.float().contiguous() for n, t in zip(given, parts, strict=True)}
        part = call._replace(**floats)
        rotated = codes.rotate(_values(part).flatten(0, -2), call.group_size)
        codes.quantize_rows(q.flatten(0, -2), scales.flatten(0, -2), rotated)
        if call.act == "rms_norm" and not call.normalizes_first:
            scales.copy_(codes.finite_or_nan(scales * _inverse_rms(part.x, call.eps)))
    if call.tiled:
        all_codes.copy_(tiles.tiled(all_codes))


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 512).bfloat16()
    weight, modulation = draws.normal(generator, 2, 512)
    yield Sample("none", Activation(x, group_size=256), 1e-6)
    yield Sample("tiled", Activation(x, tiled=True), 1e-6)
    for dtype in (torch.bfloat16, torch.float32):
        vector, scale = weight.to(dtype), modulation.to(dtype)
        yield Sample(f"rms_norm, {dtype} weight", Activation(x, "rms_norm", vector, 1e-6, None, 256), 1e-5)
        yield Sample(f"{dtype} modulation", Activation(x, modulation=scale, group_size=16), 1e-6)
    yield Sample("rms_norm, modulated", Activation(x, "rms_norm", x[0], 1e-6, x[1], 64), 1e-5)
    for act in NORMS:
        yield Sample(
            f"{act}, shifted", Activation(x + 1, act, weight, 1e-6, x.flip(0), 256, modulation), 5e-3
        )
    for act in ("gelu_tanh", *GATED):
        yield Sample(act, Activation(x, act, group_size=256), 5e-3)
    for act in ("gelu_tanh", "swiglu"):
        yield Sample(f"{act}, with a lead", Activation(x, act, group_size=256, lead=x.flip(0)), 5e-3)


QUANTIZE_ACTIVATION = Op(
    "quantize_int8_activation(Tensor x, str input_act, Tensor? input_act_weight, float input_act_eps, "
    "Tensor? modulation_scale, int group_size, Tensor? shift, Tensor? partner, Tensor? lead, bool tiled) "
    "-> (Tensor, Tensor)",
    "kitchen-quant",
    _check,
    _outputs,
    _reference,
    _samples,
)


def _quantize(*args: Any) -> tuple[Tensor, Tensor]:
    call = Activation(*args)
    _check(QUANTIZE_ACTIVATION.name, *call)
    check_has_weight(QUANTIZE_ACTIVATION.name, call)
    return QUANTIZE_ACTIVATION.prechecked(*call)


@public(QUANTIZE_ACTIVATION)
def quantize_int8_activation(
    x: Tensor,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float | None = 0.0,
    modulation_scale: Tensor | None = None,
    group_size: int = 1,
) -> tuple[Tensor, Tensor]:
    """Quantize Rot(act(x) * (1 + modulation_scale)) by rows, as `int8_linear` does before its GEMM.

    Returns int8 codes (..., K) and fp32 scales (..., 1). A `group_size` of 1 means no rotation.
    """
    input_act = "none" if input_act is None else input_act
    eps = forms.rms_eps(input_act_eps)
    return replayed(_quantize, x, input_act, input_act_weight, eps, modulation_scale, group_size)
