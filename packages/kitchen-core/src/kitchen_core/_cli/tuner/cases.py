"""Random inputs for each op that is tuned. `torch` is what a stock model runs in its place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core
from kitchen_core._base.bench_case import Case, normal
from kitchen_core._base.problem import Problem


def _int8_gemm(dtype: torch.dtype, k: int, n: int, rows: int) -> Case:
    group = next((size for size in (256, 64, 16) if k % size == 0), None)
    options = {"out_dtype": dtype, "convrot": bool(group), "convrot_groupsize": group or 256}

    def inputs() -> tuple[Tensor, ...]:
        weight = normal(n, k, dtype=dtype) * k**-0.5
        return normal(rows, k, dtype=dtype), weight, *kitchen_core.quantize_int8_rowwise(weight)

    return _case(
        inputs,
        lambda library, x, _, codes, scales: library.int8_linear(x, codes, scales, **options),
        {"torch": lambda x, weight, *_: functional.linear(x, weight)},
    )


def _scaled_mm_fp8(dtype: torch.dtype, k: int, n: int, rows: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        x, weight = normal(rows, k, dtype=dtype), normal(n, k, dtype=dtype)
        scale = torch.full((), k**-0.25, dtype=torch.float32)
        return x, weight, x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T, scale

    return _case(
        inputs,
        lambda library, _x, _weight, a, b, scale: library.scaled_mm_fp8(a, b, scale, scale, None, dtype),
        {"torch": lambda x, weight, *_: functional.linear(x, weight)},
        peer=lambda peer, _x, _weight, a, b, scale: peer.scaled_mm_v2.scaled_mm_v2(
            a, b, scale, scale, None, dtype
        ),
    )


def _fp16_linear(_default: torch.dtype, k: int, n: int, name: str, rows: int) -> Case:
    dtype = getattr(torch, name)
    return _case(
        lambda: (normal(rows, k, dtype=dtype), normal(n, k, dtype=dtype) * k**-0.5),
        lambda library, x, weight: library.fp16_linear(x, weight),
    )


def _attention(op: str, _default: torch.dtype, dim: int, name: str, heads: int, rows: int, keys: int) -> Case:
    return _case(
        lambda: tuple(
            normal(1, heads, count, dim, dtype=getattr(torch, name)) for count in (rows, keys, keys)
        ),
        lambda library, q, k, v: getattr(library, op)(q, k, v),
        {"torch": functional.scaled_dot_product_attention},
        peer=op == "int8_attention",
    )


def _fp16_conv3d(_default: torch.dtype, filters: int, channels: int, *rest: Any) -> Case:
    frames, rows, columns, name, *extents = rest
    taps = frames, rows, columns

    def inputs() -> tuple[Tensor, ...]:
        padded = (extent + count - 1 for extent, count in zip(extents, taps, strict=True))
        shapes = (1, *padded, channels), (filters, *taps, channels)
        x, weight = (normal(*shape, dtype=getattr(torch, name)).movedim(-1, 1) for shape in shapes)
        return x, weight * weight[0].numel() ** -0.5, x.new_ones(filters)

    if len(extents) != 3:
        raise ValueError
    return _case(inputs, lambda library, *args: library.fp16_conv3d(*args))


_case = partial(Case, "tune", "")
# Each takes the card's 16-bit dtype, then a problem's sizes and amounts.
MAKERS: dict[str, Callable[..., Case]] = {
    "int8_gemm": _int8_gemm,
    "scaled_mm_fp8": _scaled_mm_fp8,
    "fp16_linear": _fp16_linear,
    "fp16_conv3d": _fp16_conv3d,
    "attention": partial(_attention, "attention"),
    "int8_attention": partial(_attention, "int8_attention"),
}


def case_of(problem: Problem, dtype: torch.dtype) -> Case:
    return MAKERS[problem.op](dtype, *problem.sizes, *problem.amounts)
