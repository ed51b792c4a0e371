"""The linear layers of MiniMax H3 and MOSS-Image, against PyTorch's 16-bit and FP8 products."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._base.torch_private import scaled_mm
from kitchen_core._cli.block import Linear

# M, K, N
_MODEL_SHAPES = [
    *((38339, k, n) for k, n in [(5376, 21504), (7168, 5376), (5376, 28672), (14336, 5376)]),
    *((12544, k, n) for k, n in [(3072, 9216), (3072, 3072), (3072, 16384), (8192, 3072)]),
]
_SKINNY_SHAPES = [(m, k, n) for m in (1, 16, 64) for k, n in [(3072, 3072), (3072, 18432), (14336, 5376)]]
_SHORT_SHAPES = [(m, k, n) for m in (1024, 4096) for k, n in [(1536, 1536), (3072, 12288)]]


def _int8_linear(group: str, m: int, k: int, n: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        return normal(m, k), *Linear.quantize(normal(n, k) * k**-0.5)

    return Case(
        f"gemm/{group}",
        f"{m}x{k}x{n}",
        inputs,
        lambda library, x, _, codes, scales: library.int8_linear(x, codes, scales, convrot=True),
        {"torch": lambda x, weight, *_: functional.linear(x, weight)},
        operations=2 * m * n * k,
    )


def _residual(m: int, k: int, n: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        _, codes, scales = Linear.quantize(normal(n, k) * k**-0.5)
        return normal(m, k), codes, scales, normal(n), normal(m, n), normal(n)

    return Case(
        "gemm/residual",
        f"{m}x{k}x{n}",
        inputs,
        lambda library, x, codes, scales, bias, residual, gate: library.int8_linear(
            x, codes, scales, bias, convrot=True, residual=residual, residual_scale=gate
        ),
        operations=2 * m * n * k,
    )


def _fp8(m: int, k: int, n: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        a, b = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        return a, b.T, torch.ones(()), torch.full((), k**-0.5)

    return Case(
        "gemm/fp8",
        f"{m}x{k}x{n}",
        inputs,
        lambda library, *args: library.scaled_mm_fp8(*args),
        {"torch": lambda a, b, x, y: scaled_mm(a, b, x, y, out_dtype=torch.bfloat16)},
        peer=False,
        operations=2 * m * n * k,
    )


def _fp16_linear(m: int, k: int, n: int) -> Case:
    return Case(
        "gemm/fp16_linear",
        f"{m}x{k}x{n}",
        lambda: (normal(m, k, dtype=torch.float16), normal(n, k, dtype=torch.float16) * k**-0.5),
        lambda library, x, weight: library.fp16_linear(x, weight),
        {"torch": functional.linear},
        operations=2 * m * n * k,
    )


CASES = [
    *(_int8_linear("int8_linear", *shape) for shape in _MODEL_SHAPES),
    *(_int8_linear("skinny", *shape) for shape in _SKINNY_SHAPES),
    *(_int8_linear("short", *shape) for shape in _SHORT_SHAPES),
    # Short, and small enough for any card. K = 12288 is a stride on which memory channels collide.
    *(
        _int8_linear("rdna", 4608, k, n)
        for k, n in [(3072, 3072), (3072, 12288), (12288, 3072), (12544, 3072)]
    ),
    *(_residual(*shape) for shape in [(1797, 8192, 2048), (12544, 3072, 3072)]),
    *(_fp8(*shape) for shape in _MODEL_SHAPES),
    *(_fp16_linear(*shape) for shape in [(1797, 8192, 2048), (12544, 3072, 9216)]),
]
