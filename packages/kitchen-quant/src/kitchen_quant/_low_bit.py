"""Runs the kernels of the low-bit formats: their decoders, and their quantizers."""

from typing import Any

from torch import Tensor

from kitchen_core._ops.quant.levels_reference import Levels, write_codebook
from kitchen_core._ops.quant.packing import E4M3, RUN, Packed, aligned, beyond_kernels, for_launcher
from kitchen_core._sdk import DTYPE_CODES, SCALE_FLOOR, Gpu, Kernel, scratch
from kitchen_quant import _plan
from kitchen_quant._operands import rows_of
from kitchen_quant._plan import QUANTIZER_RUN, group_too_large
from kitchen_quant._rows import too_large


def _expand(gpu: Gpu, out: Tensor, *args: Any) -> None:
    dtype, scales, group_size = args[6:]
    scales = None if scales is None else scales.float().contiguous()
    gpu.launch("expand", for_launcher(Packed(*args[:6])), out, DTYPE_CODES.get(dtype, 0), scales, group_size)


def _expand_declines(_gpu: Gpu, *args: Any) -> str | None:
    return beyond_kernels(Packed(*args[:6])) or group_too_large(args[8])


def _recode(gpu: Gpu, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    codes, scales = outputs
    if not codes.numel():
        scales.fill_(SCALE_FLOOR)
        return
    plan = _plan.plan_rows(*codes.shape, QUANTIZER_RUN, gpu.device.multiprocessors)
    gpu.launch("recode", plan, for_launcher(Packed(*args[:6])), args[6], codes, scales)


def _recode_declines(_gpu: Gpu, *args: Any) -> str | None:
    weight = Packed(*args[:6])
    if weight.shape[1] > _plan.ONE_STEP_WIDTH:
        return f"the kernel takes K up to {_plan.ONE_STEP_WIDTH}"
    return beyond_kernels(weight) or group_too_large(args[6])


def _quantize_int4(gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, group_size: int, seed: int) -> None:
    width = x.shape[-1]
    if not width:
        outputs[1].fill_(SCALE_FLOOR)
        return
    plan = _plan.plan_rows(x.numel() // width, width, QUANTIZER_RUN, gpu.device.multiprocessors)
    gpu.launch("quantize_int4", plan, *rows_of(x, x.shape, width), group_size, seed, *outputs)


def _in_blocks(
    gpu: Gpu,
    kernel: str,
    outputs: Any,
    x: Tensor,
    padded: tuple[int, int],
    operand: Any = None,
    variant: bool = False,
) -> None:
    dtype = 0 if operand is None else DTYPE_CODES[operand.dtype]
    gpu.launch(
        "quantize_blocks", kernel, aligned(x), DTYPE_CODES[x.dtype], *x.shape, *padded, operand, dtype,
        variant, *outputs,
    )  # fmt: skip


def _nvfp4(gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, whole: Tensor, hi_first: bool) -> None:
    rows, blocks = outputs[1].shape
    _in_blocks(gpu, "quantize_nvfp4", outputs, x, (rows, 16 * blocks), whole.float(), hi_first)


def _mxfp8(gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor) -> None:
    rows, blocks = outputs[1].shape
    _in_blocks(gpu, "quantize_mxfp8", outputs, x, (rows, 32 * blocks))


def _smoothed(
    gpu: Gpu, outputs: tuple[Tensor, Tensor], x: Tensor, smooth: Tensor, rows: int, unsigned: bool
) -> None:
    _in_blocks(gpu, "quantize_svdquant", outputs, x, (rows, x.shape[1]), aligned(smooth), unsigned)


def _too_many(_gpu: Gpu, x: Tensor, *rest: Any) -> str | None:
    rows = max(len(x) + 127, *(value for value in rest if isinstance(value, int)), 0)
    return "the kernel takes fewer than 2^35 values" if rows * (x.shape[1] + 127) >= RUN << 31 else None


def _levels(gpu: Gpu, outputs: tuple[Tensor, ...], *args: Any) -> None:
    (codes, steps, scales, _, codebook), call = outputs, Levels(*args)
    if call.has_codebook:
        write_codebook(codebook, call)
    x = call.weight
    gpu.launch(
        "quantize_levels", aligned(x), DTYPE_CODES[x.dtype], *x.shape, call.rotation, call.group, call.bits,
        codebook if call.has_codebook else None, call.scale_dtype == E4M3, call.searches, call.seed,
        scratch(x, 4 * x.numel() // RUN), codes, steps, scales,
    )  # fmt: skip


def _levels_declines(gpu: Gpu, *args: Any) -> str | None:
    call = Levels(*args)
    if not call.symmetric or call.group not in (16, 32, 64, 128, 256):
        return "the kernel takes symmetric groups of 16, 32, 64, 128 or 256"
    return group_too_large(call.rotation) or too_large(gpu, call.weight)


KERNELS = [
    Kernel(
        op="expand_packed", family="low-bit decoders", run=_expand, declines=_expand_declines, replayable=True
    ),
    Kernel(
        op="recode_packed", family="low-bit decoders", run=_recode, declines=_recode_declines, replayable=True
    ),
    Kernel(
        op="quantize_int4_convrot",
        family="INT4 quantizers",
        run=_quantize_int4,
        declines=lambda gpu, x, group_size, _seed: group_too_large(group_size) or too_large(gpu, x),
        replayable=True,
    ),
    Kernel(op="quantize_int4_smoothed", family="INT4 quantizers", run=_smoothed, declines=_too_many),
    Kernel(op="quantize_nvfp4", family="block floats", run=_nvfp4, declines=_too_many),
    Kernel(op="quantize_mxfp8", family="block floats", run=_mxfp8, declines=_too_many),
    Kernel(op="quantize_w4a8_int8_weight", family="W4A8 quantizer", run=_levels, declines=_levels_declines),
]
