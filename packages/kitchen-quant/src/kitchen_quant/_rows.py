"""Runs the row kernels: the rowwise and ConvRot quantizers, and the norms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kitchen_core._ops.quant.activation import ACTIVATIONS, GATED, Activation
from kitchen_core._sdk import DTYPE_CODES, SCALE_FLOOR, Gpu, Kernel
from kitchen_quant import _plan
from kitchen_quant._operands import Layout, dense, padded, rows_of, trim, widened
from kitchen_quant._plan import MOST_ROWS, MOST_WIDTH, NORM_RUN, QUANTIZER_RUN, Plan

_NO_OPERAND = None, (0, 0, 0, 0)


def too_large(_gpu: Gpu, x: Tensor, *_: object) -> str | None:
    if x.numel() > MOST_WIDTH and (x.shape[-1] > MOST_WIDTH or x.numel() // x.shape[-1] > MOST_ROWS):
        return f"the kernel takes up to {MOST_ROWS} rows of up to {MOST_WIDTH} elements"
    return None


def _planned(gpu: Gpu, out: Tensor, run: int) -> tuple[Plan, Tensor]:
    width = out.shape[-1]
    plan = _plan.plan_rows(out.numel() // width, width, run, gpu.device.multiprocessors)
    return plan, widened(out, plan.width)


def _vector(vector: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    if vector is None:
        return None, 0
    return dense(vector if vector.shape[-1:] == (width,) else vector.reshape(-1), width), DTYPE_CODES[
        vector.dtype
    ]


def quantize_activation(gpu: Gpu, outputs: tuple[Tensor, Tensor], *args: Any, seed: int = 0) -> None:
    codes, scales = outputs
    if not codes.numel():
        scales.fill_(SCALE_FLOOR)
        return
    x, act, weight, eps, modulation, group_size, shift, partner, lead, tiled = Activation(*args)
    plan, written = _planned(gpu, codes, QUANTIZER_RUN)
    lead_width = 0 if lead is None else lead.shape[-1]
    width = plan.width - lead_width
    halves = act in GATED and partner is None
    if halves and written is not codes:
        x = padded(x.unflatten(-1, (2, -1)), width).flatten(-2)

    def operand(tensor: Tensor | None, full: Sequence[int], width: int) -> tuple[Tensor | None, Layout]:
        return _NO_OPERAND if tensor is None else rows_of(tensor, full, width)

    if modulation is not None and modulation.numel() == codes.shape[-1] != modulation.shape[-1:].numel():
        modulation = modulation.reshape(-1)
    gpu.launch(
        "quantize_rows", plan, ACTIVATIONS.index(act), group_size, seed,
        operand(x, x.shape, 2 * width if halves else width), operand(partner, x.shape, width),
        operand(lead, (*x.shape[:-1], lead_width), lead_width), lead_width, *_vector(weight, width), eps,
        operand(modulation, codes.shape, plan.width), operand(shift, codes.shape, plan.width),
        written, tiled, scales,
    )  # fmt: skip
    trim(codes, written)


def quantize_rowwise(gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, seed: int) -> None:
    quantize_activation(gpu, outputs, x, seed=seed)


def quantize_convrot(gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, group_size: int, seed: int) -> None:
    quantize_activation(gpu, outputs, *Activation(x, group_size=group_size), seed=seed)


def _normalize(
    gpu: Gpu,
    kernel: str,
    out: Tensor,
    x: Tensor,
    factor: Tensor,
    gate: Tensor | None,
    addend: Tensor,
    eps: float,
) -> None:
    plan, written = _planned(gpu, out, NORM_RUN)
    full, width = x.shape, plan.width
    gpu.launch(
        "normalize_rows", plan, kernel, eps, written, *rows_of(x, full, width), *rows_of(factor, full, width),
        *(_NO_OPERAND if gate is None else rows_of(gate, full, width)), *rows_of(addend, full, width),
    )  # fmt: skip
    trim(out, written)


def adaln(gpu: Gpu, out: Tensor, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> None:
    _normalize(gpu, "adaln", out, x, scale, None, shift, eps)


def rms_adaln(gpu: Gpu, out: Tensor, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> None:
    _normalize(gpu, "rms_adaln", out, x, scale, None, shift, eps)


def rms_gated_residual(
    gpu: Gpu, out: Tensor, x: Tensor, weight: Tensor, residual: Tensor, gate: Tensor, eps: float
) -> None:
    _normalize(gpu, "rms_gated_residual", out, x, weight, gate, residual, eps)


def _convrot_declines(gpu: Gpu, x: Tensor, group_size: int, _seed: int) -> str | None:
    return _plan.group_too_large(group_size) or too_large(gpu, x)


def _activation_declines(gpu: Gpu, *args: Any) -> str | None:
    call = Activation(*args)
    if call.normalizes_first and call.x.shape[-1] > _plan.ONE_STEP_WIDTH:
        return f"the kernel takes this norm over at most {_plan.ONE_STEP_WIDTH} elements"
    return _plan.group_too_large(call.group_size) or too_large(gpu, call.x)


KERNELS = [
    Kernel(
        op="quantize_int8_rowwise",
        family="ConvRot",
        run=quantize_rowwise,
        declines=too_large,
        replayable=True,
    ),
    Kernel(
        op="quantize_int8_convrot_weight",
        family="ConvRot",
        run=quantize_convrot,
        declines=_convrot_declines,
        replayable=True,
    ),
    Kernel(
        op="quantize_int8_activation",
        family="ConvRot",
        run=quantize_activation,
        declines=_activation_declines,
        replayable=True,
    ),
    Kernel(op="adaln", family="AdaLN", run=adaln, declines=too_large, replayable=True),
    Kernel(op="rms_adaln", family="AdaLN", run=rms_adaln, declines=too_large, replayable=True),
    Kernel(
        op="rms_gated_residual", family="AdaLN", run=rms_gated_residual, declines=too_large, replayable=True
    ),
]
