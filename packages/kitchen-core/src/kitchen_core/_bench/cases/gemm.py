"""The linear layers of MiniMax H3 and MOSS-Image, against PyTorch's 16-bit linear."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._bench.case import Case, normal
from kitchen_core._block import Linear


def _int8_linear(m: int, k: int, n: int) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        return normal(m, k), *Linear.quantize(normal(n, k) * k**-0.5)

    return Case(
        "gemm/int8_linear",
        f"{m}x{k}x{n}",
        inputs,
        lambda library, x, _, codes, scales: library.int8_linear(x, codes, scales, convrot=True),
        {"torch": lambda x, weight, *_: functional.linear(x, weight)},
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
    *(_int8_linear(38339, k, n) for k, n in [(5376, 21504), (7168, 5376), (5376, 28672), (14336, 5376)]),
    *(_int8_linear(12544, k, n) for k, n in [(3072, 9216), (3072, 3072), (3072, 16384), (8192, 3072)]),
    _fp16_linear(1797, 8192, 2048),
]
