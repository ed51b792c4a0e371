"""The quantizers. Their traffic is one read of the input and one write of the output."""

import torch

from kitchen_core._bench.case import Case, normal

_FP8_ELEMENTS = 64 * 2**20
_FP8 = torch.float8_e4m3fn


def _convrot(m: int, k: int) -> Case:
    return Case(
        "quant/convrot",
        f"{m}x{k}",
        lambda: (normal(m, k),),
        lambda library, x: library.quantize_int8_convrot_weight(x, 256),
        # Its standalone op, which is slower than the quantizer inside its int8_linear.
        peer=lambda peer, x: peer.registry.get_implementation("quantize_int8_convrot_weight")(x, 256),
        bytes_moved=3 * m * k,
    )


CASES = [
    Case(
        "quant/fp8",
        "quantize-64M",
        lambda: (normal(_FP8_ELEMENTS), torch.tensor(0.02)),
        lambda library, x, scale: library.quantize_per_tensor_fp8(x, scale),
        bytes_moved=3 * _FP8_ELEMENTS,
    ),
    Case(
        "quant/fp8",
        "dequantize-64M",
        lambda: (normal(_FP8_ELEMENTS).to(_FP8), torch.tensor(0.02)),
        lambda library, x, scale: library.dequantize_per_tensor_fp8(x, scale),
        bytes_moved=3 * _FP8_ELEMENTS,
    ),
    Case(
        "quant/fp8",
        "stochastic-64M",
        lambda: (normal(_FP8_ELEMENTS), torch.randint(256, (_FP8_ELEMENTS,), dtype=torch.uint8)),
        lambda library, x, rng: library.stochastic_rounding_fp8(x, rng),
        bytes_moved=4 * _FP8_ELEMENTS,
    ),
    Case(
        "quant/rowwise",
        "30000x5376",
        lambda: (normal(30000, 5376),),
        lambda library, x: library.quantize_int8_rowwise(x),
        bytes_moved=3 * 30000 * 5376,
    ),
    _convrot(6304, 3072),
    _convrot(30000, 5376),
    _convrot(30000, 14336),
]
