"""Linear layers on low-bit weights, and their decoders and quantizers."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._ops.gemm.packed_layer import packed_linear
from kitchen_core._ops.quant.dequantizers import expand
from kitchen_core._ops.quant.packed_samples import random_packed
from kitchen_core._ops.quant.packing import E8M0, PACKINGS, Packed

# M, K, N
_LONG, _ONE_ROW = [(4096, 3072, 12288), (32768, 5376, 14336)], (1, 3072, 18432)
_N, _K = 12288, 3072
_Q4_K = 12


def _weight(packing: str, n: int, k: int) -> Packed:
    weight = random_packed(None, packing, n, k, 32 if packing == "w6a8" else 0)
    return (
        weight._replace(scales=weight.scales.view(E8M0))
        if packing == "mxfp8" and weight.scales is not None
        else weight
    )


def _linear(
    name: str, shape: tuple[int, int, int], call: Callable[..., Any], packing: str = "", **rivals: Any
) -> Case:
    """call(library, x, weight, row scales)."""
    m, k, n = shape

    def inputs() -> tuple[Any, ...]:
        return normal(m, k), _weight(packing or name.partition("-")[0], n, k), torch.rand(n) / 1000

    group = f"low-bit/{name}{'-one-row' * (m == 1)}"
    return Case(group, f"{m}x{k}x{n}", inputs, call, operations=2 * m * n * k * (m > 1), **rivals)


def _levels(library: Any, x: Tensor, w: Packed, scales: Tensor) -> Tensor:
    return library.w4a8_int8_linear(x, w.data, w.scales, scales, w.extra, group_size=w.group)


def _w4a4(library: Any, x: Tensor, w: Packed, scales: Tensor) -> Tensor:
    return library.convrot_w4a4_linear(x, w.data, scales)


def _awq(library: Any, x: Tensor, w: Packed, _scales: Tensor) -> Tensor:
    return library.gemv_awq_w4a16(x, w.data, w.scales, w.extra)


def _dequantized_linear(library: Any, x: Tensor, w: Packed, _scales: Tensor) -> Tensor:
    """What ComfyUI runs on any GPU before Blackwell."""
    if w.packing == "mxfp8":
        # The peer has no kernel for this, and its PyTorch path is disabled while it is timed.
        eager = importlib.import_module(f"{library.__name__}.backends.eager")
        return functional.linear(x, eager.dequantize_mxfp8(w.data, w.scales, x.dtype))
    return functional.linear(x, library.dequantize_nvfp4(w.data, w.extra, w.scales))


def _as_diffusers(x: Tensor, w: Packed, _scales: Tensor) -> Tensor:
    gguf = importlib.import_module("diffusers.quantizers.gguf.utils")
    blocks = gguf.GGUFParameter(
        w.data, quant_type=importlib.import_module("gguf").GGMLQuantizationType(_Q4_K)
    )
    return functional.linear(x, gguf.dequantize_gguf_tensor(blocks).to(x.dtype))


def _block_floats(packing: str, shape: tuple[int, int, int], recode: bool) -> Case:
    return _linear(
        packing + "-recoded" * recode,
        shape,
        lambda _, x, w, __: packed_linear(x, w, None, x.dtype, recode),
        peer=_dequantized_linear,
    )


def _gguf(shape: tuple[int, int, int], recode: bool) -> Case:
    return _linear(
        "Q4_K" + "-recoded" * recode,
        shape,
        lambda library, x, w, _: library.gguf_linear(x, w.data, _Q4_K, recode=recode),
        peer=False,
        others={"torch": _as_diffusers},
    )


def _svdquant(m: int, k: int, n: int) -> Case:
    def call(library: Any, x: Tensor, w: Packed, smooth: Tensor, down: Tensor, up: Tensor) -> Tensor:
        codes, scales, hidden = library.quantize_svdquant_w4a4(x, smooth, down)
        return library.scaled_mm_svdquant_w4a4(codes, w.data, scales, w.scales, hidden, up)

    return Case(
        "low-bit/svdquant",
        f"{m}x{k}x{n}",
        lambda: (normal(m, k), _weight("svdquant", n, k), normal(k).abs() + 1, normal(k, 32), normal(n, 32)),
        call,
        operations=2 * m * n * k,
    )


def _decoder(packing: str) -> Case:
    elements, size = PACKINGS[packing]
    dtype = torch.int8 if Packed(torch.empty(0), packing).is_integer else torch.bfloat16
    return Case(
        "low-bit/decode",
        packing,
        lambda: (_weight(packing, _N, _K),),
        lambda _, weight: expand(weight, dtype),
        peer=False,
        bytes_moved=_N * _K * (size + elements * dtype.itemsize) // elements,
    )


def _quantizer(label: str, call: Callable[..., Any]) -> Case:
    return Case("low-bit/quantize", label, lambda: (normal(_N, _K), torch.linspace(-1, 1, 16)), call)


CASES = [
    *(_linear(name, shape, _levels) for name in ("w4a8", "w6a8") for shape in (*_LONG, _ONE_ROW)),
    *(_linear("w4a4", shape, _w4a4, "int4") for shape in (*_LONG, _ONE_ROW)),
    *(_linear("awq", shape, _awq) for shape in (_LONG[0], _ONE_ROW)),
    _svdquant(*_LONG[0]),
    *(_block_floats(packing, _LONG[0], recode) for packing in ("nvfp4", "mxfp8") for recode in (False, True)),
    _gguf(_LONG[0], False),
    _gguf(_LONG[0], True),
    _gguf(_ONE_ROW, False),
    *(_decoder(packing) for packing in PACKINGS if not packing.endswith(("_first", "_unsigned"))),
    _quantizer(
        "w4a8", lambda library, x, levels: library.quantize_w4a8_int8_weight(x, codebook_tensor=levels)
    ),
    _quantizer("w6a8", lambda library, x, _: library.quantize_w4a8_int8_weight(x, 32, bits=6)),
    _quantizer("w4a4", lambda library, x, _: library.quantize_convrot_w4a4_weight(x)),
    _quantizer("nvfp4", lambda library, x, levels: library.quantize_nvfp4(x, levels[-1])),
    _quantizer("mxfp8", lambda library, x, _: library.quantize_mxfp8(x)),
]
