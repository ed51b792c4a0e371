"""The host's time for a tiny call."""

import torch

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._cli.block import Linear

CASES = [
    Case(
        "host/call",
        "quantize_per_tensor_fp8",
        lambda: (normal(16, 256), torch.tensor(0.02)),
        lambda library, x, scale: library.quantize_per_tensor_fp8(x, scale),
        host=True,
    ),
    Case(
        "host/call",
        "int8_linear",
        lambda: (normal(16, 256), *Linear.quantize(normal(256, 256))[1:]),
        lambda library, x, codes, scales: library.int8_linear(x, codes, scales, convrot=True),
        host=True,
    ),
]
