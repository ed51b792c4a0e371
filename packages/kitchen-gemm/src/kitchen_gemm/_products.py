"""Each op as a call of the one GEMM."""

from functools import partial

import torch
from torch import Tensor

from kitchen_core._ops.gemm.fp16_linear import is_plain_linear
from kitchen_core._ops.gemm.terms import are_fused, with_any_terms
from kitchen_core._sdk import Gpu, Kernel, tiles
from kitchen_gemm._fp8 import scaled_mm_fp8
from kitchen_gemm._gemm import gemm, too_deep


def _int8_gemm(
    gpu: Gpu,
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
    tile: int | None = None,
) -> None:
    if q_tiled and not are_fused(out, bias, residual, residual_scale):
        q, q_tiled = tiles.untiled(q), False
    product = partial(gemm, gpu, left_tiled=q_tiled, right_tiled=weight_tiled, tile=tile)
    low_rank = None if hidden is None or up is None else (hidden, up)
    with_any_terms(product, out, q, weight, (scale, weight_scale), bias, residual, residual_scale, low_rank)


def _mm_int8(gpu: Gpu, out: Tensor, a: Tensor, b: Tensor) -> None:
    gemm(gpu, out, a, b.T)


def _fp16_linear(
    gpu: Gpu,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    tile: int | None = None,
) -> None:
    with_any_terms(partial(gemm, gpu, tile=tile), out, x, weight, None, bias, residual, scale)


def _fp16_linear_declines(gpu: Gpu, x: Tensor, *_: object) -> str | None:
    return "the kernel takes fp16 and bf16, not fp32" if x.dtype == torch.float32 else too_deep(gpu, x)


def _torch_linear_is_faster(
    gpu: Gpu, x: Tensor, _weight: Tensor, bias: Tensor | None, residual: Tensor | None, _scale: object
) -> bool:
    # On RDNA, WMMA GEMMs like ours are reported to beat PyTorch only above K = 4096.
    return is_plain_linear(x, bias, residual) and (gpu.isa == "nvidia" or x.shape[-1] <= 4096)


def _tiles(gpu: Gpu, *, wide: bool = False) -> list[dict[str, int]]:
    return [{"tile": tile} for tile in range(gpu.launchers.WIDE_TILE + (wide and "e4m3" in gpu.elements))]


KERNELS = [
    Kernel(
        op="int8_gemm",
        family="INT8 GEMM",
        run=_int8_gemm,
        needs=("i8", "bf16"),
        replayable=True,
        variants=partial(_tiles, wide=True),
    ),
    Kernel(op="mm_int8", family="INT8 GEMM", run=_mm_int8, needs=("i8",)),
    Kernel(
        op="scaled_mm_fp8",
        family="FP8 GEMM",
        run=scaled_mm_fp8,
        declines=too_deep,
        needs=("f16",),
        variants=_tiles,
    ),
    Kernel(
        op="fp16_linear",
        family="16-bit GEMM",
        run=_fp16_linear,
        declines=_fp16_linear_declines,
        torch_is_faster=_torch_linear_is_faster,
        needs=("f16", "bf16"),
        replayable=True,
        variants=_tiles,
    ),
]
