"""What no single wheel decides: a whole transformer block, and the host's time for a tiny call."""

import torch

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._cli.block import H3, Block, Linear

_TOKENS = 32768

CASES = [
    Case(
        "block/h3",
        f"T{_TOKENS}",
        lambda: (Block.random(H3, torch.bfloat16), normal(1, _TOKENS, H3.hidden)),
        lambda library, block, x: block.quantized(library, x, tau=1.4),
        {"torch": Block.plain},
        show_memory=True,
    ),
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
