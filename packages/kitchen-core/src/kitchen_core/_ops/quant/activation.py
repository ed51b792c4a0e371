"""The first half of an INT8 linear: activation, modulation, rotation and rowwise quantization."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws, forms

ACTIVATIONS = ("none", "gelu_tanh", "swiglu", "situ", "rms_norm")
GATED = ("swiglu", "situ")


def activated_width(x: Tensor, input_act: str) -> int:
    """K: the width of the activation's result."""
    return x.shape[-1] // 2 if input_act in GATED else x.shape[-1]


def _check_vector(name: str, argument: str, vector: Tensor, x: Tensor, width: int) -> None:
    checks.tensor(name, argument, vector, FLOATS, device=x.device)
    if vector.numel() != width:
        checks.refuse(name, argument, f"of shape {tuple(vector.shape)}", f"of K = {width} elements")


def _check(
    name: str,
    x: Tensor,
    input_act: str,
    weight: Tensor | None,
    eps: float,
    modulation_scale: Tensor | None,
    group_size: int,
) -> None:
    codes.check_rows(name, "x", x, FLOATS)
    width = activated_width(x, input_act)
    if input_act != "none":
        checks.one_of(name, "input_act", input_act, ACTIVATIONS)
        if input_act in GATED and x.shape[-1] % 2:
            checks.refuse(name, "x", f"of shape {tuple(x.shape)}", f"of even width for {input_act!r}")
    weight_name, eps_name = (
        ("norm_weight", "norm_eps") if name.endswith("modulated") else ("input_act_weight", "input_act_eps")
    )
    if input_act == "rms_norm":
        if weight is None:
            checks.refuse(name, weight_name, None, f"a tensor of K = {width} elements for 'rms_norm'")
        _check_vector(name, weight_name, weight, x, width)
    elif weight is not None:
        checks.refuse(name, weight_name, "given", f"None when input_act is {input_act!r}")
    checks.finite(name, eps_name, eps, at_least=0)
    if modulation_scale is not None:
        _check_vector(name, "modulation_scale", modulation_scale, x, width)
    argument = "convrot_groupsize" if name.startswith("int8_linear") else "group_size"
    codes.check_group_size(name, argument, group_size, width, smallest=1)


def _outputs(x: Tensor, input_act: str, *_: object) -> tuple[Tensor, Tensor]:
    return codes.row_outputs(x, activated_width(x, input_act))


def _activate(x: Tensor, input_act: str) -> Tensor:
    if input_act == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        return x * torch.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if input_act not in GATED:
        return x
    left, right = x.tensor_split(2, dim=-1)
    if input_act == "swiglu":
        return functional.silu(left) * right
    # tanh would hide an infinity.
    left, right = codes.finite_or_nan(left), codes.finite_or_nan(right)
    return 100 * torch.tanh(left / 25) * torch.tanh(right / 4) * torch.sigmoid(right)


def _reference(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    input_act: str,
    weight: Tensor | None,
    eps: float,
    modulation_scale: Tensor | None,
    group_size: int,
) -> None:
    for _, (rows, q, scales) in codes.row_chunks(x, *outputs):
        rows = rows.float().contiguous()
        values = _activate(rows, input_act)
        if weight is not None:
            values = values * weight.reshape(-1).float()
        if modulation_scale is not None:
            values = values * (1 + modulation_scale.reshape(-1).float())
        codes.quantize_rows(q, scales, codes.rotate(values, group_size))
        # The norm multiplies a whole row by one number, so it changes the scale and none of the codes.
        if weight is not None and weight.numel():
            mean_square = codes.finite_or_nan(rows.square().mean(-1, keepdim=True))
            scales.copy_(codes.finite_or_nan(scales * (mean_square + eps).rsqrt()))


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 512).bfloat16()
    weight, modulation = draws.normal(generator, 2, 512)
    yield Sample("none", (x, "none", None, 0.0, None, 256), 1e-6)
    for dtype in (torch.bfloat16, torch.float32):
        vector, scale = weight.to(dtype), modulation.to(dtype)
        yield Sample(f"rms_norm, {dtype} weight", (x, "rms_norm", vector, 1e-6, None, 256), 1e-5)
        yield Sample(f"{dtype} modulation", (x, "none", None, 0.0, scale, 16), 1e-6)
    yield Sample("rms_norm, modulated", (x, "rms_norm", x[0], 1e-6, x[1], 64), 1e-5)
    for input_act in ("gelu_tanh", *GATED):
        yield Sample(input_act, (x, input_act, None, 0.0, None, 256), 5e-3)


QUANTIZE_ACTIVATION = Op(
    "quantize_int8_activation(Tensor x, str input_act, Tensor? input_act_weight, float input_act_eps, "
    "Tensor? modulation_scale, int group_size) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check,
    _outputs,
    _reference,
    _samples,
)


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
    return replayed(QUANTIZE_ACTIVATION, x, input_act, input_act_weight, eps, modulation_scale, group_size)
