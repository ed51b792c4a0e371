"""The quantizers. Their traffic is one read of the input and one write of the output."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._ops.quant.activation import GATED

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


def _folded(input_act: str, m: int, k: int, *, modulated: bool = False) -> Case:
    """The quantizer inside int8_linear. The peer does not offer it alone."""
    width = 2 * k if input_act in GATED else k
    return Case(
        "quant/folded",
        f"{input_act}{'-modulated' * modulated}-{m}x{k}",
        lambda: (
            normal(m, width),
            normal(k) if input_act == "rms_norm" else None,
            normal(k) if modulated else None,
        ),
        lambda library, x, weight, scale: library.quantize_int8_activation(
            x, input_act, weight, 1e-6, scale, 256
        ),
        peer=False,
        bytes_moved=m * (2 * width + k),
    )


def _adaln(op: str, batch: int, tokens: int, k: int) -> Case:
    norm = functional.layer_norm if op == "adaln" else functional.rms_norm
    return Case(
        "quant/adaln",
        f"{op}-{batch}x{tokens}x{k}",
        lambda: (normal(batch, tokens, k), normal(batch, 1, k), normal(batch, 1, k)),
        lambda library, x, scale, shift: getattr(library, op)(x, scale, shift),
        others={"torch": lambda x, scale, shift: torch.addcmul(shift, norm(x, (k,), eps=1e-6), 1 + scale)},
        bytes_moved=4 * batch * tokens * k,
    )


def _codes(m: int, k: int) -> tuple[Tensor, Tensor]:
    return torch.randint(-127, 128, (m, k), dtype=torch.int8), normal(m, 1, dtype=torch.float32).abs()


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
    _folded("gelu_tanh", 30000, 14336),
    _folded("swiglu", 30000, 14336),
    _folded("situ", 12544, 8192),
    _folded("rms_norm", 30000, 5376),
    _folded("none", 30000, 5376, modulated=True),
    _folded("rms_norm", 30000, 3072, modulated=True),
    _folded("rms_norm", 30000, 5376, modulated=True),
    _adaln("adaln", 2, 12544, 3072),
    _adaln("rms_adaln", 1, 30000, 5376),
    Case(
        "quant/adaln",
        "rms_gated_residual-1x30000x5376",
        lambda: (normal(1, 30000, 5376), normal(5376), normal(1, 30000, 5376), normal(5376)),
        lambda library, *operands: library.rms_gated_residual(*operands),
        bytes_moved=6 * 30000 * 5376,
    ),
    Case(
        "quant/weights",
        "tensorwise-21504x5376",
        lambda: (normal(21504, 5376),),
        lambda library, x: library.quantize_int8_tensorwise(x),
        # The scale takes a read of its own.
        bytes_moved=5 * 21504 * 5376,
    ),
    Case(
        "quant/weights",
        "dequantize-21504x5376",
        lambda: _codes(21504, 5376),
        lambda library, q, scale: library.dequantize_int8_simple(q, scale),
        bytes_moved=5 * 21504 * 5376,
    ),
    Case(
        "quant/weights",
        "dequantize-convrot-21504x5376",
        lambda: _codes(21504, 5376),
        lambda library, q, scale: library.dequantize_int8_convrot_weight_dtype(q, scale, 256, 2),
        peer=lambda _, q, scale: torch.ops.comfy_kitchen.dequantize_int8_convrot_weight_dtype(
            q, scale, 256, 2
        ),
        bytes_moved=3 * 21504 * 5376,
    ),
    Case(
        "quant/host",
        "rowwise",
        lambda: (normal(8, 256),),
        lambda library, x: library.quantize_int8_rowwise(x),
        host=True,
    ),
    Case(
        "quant/host",
        "adaln",
        lambda: (normal(1, 8, 256), normal(1, 1, 256), normal(1, 1, 256)),
        lambda library, x, scale, shift: library.adaln(x, scale, shift),
        host=True,
    ),
]
