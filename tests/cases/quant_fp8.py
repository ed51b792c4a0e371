import torch

import kitchen_core as ck
from cases import Case
from cases.quant_formulas import FLOATS, FP8S, assert_fp8, assert_identical, fp8_nearest, fp8_stochastic

# 8 runs of 16, and a tail of 7.
SHAPE = (3, 45)


def _cases(name, dtype, fp8_name, fp8):
    label = f"{name}-{fp8_name}"
    contract = label == "bf16-e4m3"
    yield Case(
        ck.quantize_per_tensor_fp8,
        label,
        lambda: {"x": torch.randn(SHAPE).to(dtype), "scale": torch.tensor([0.0031]), "output_type": fp8},
        lambda result, x, scale, output_type: assert_fp8(result, fp8_nearest(x.float() / scale, fp8), fp8),
        contract,
    )
    yield Case(
        ck.dequantize_per_tensor_fp8,
        label,
        lambda: {"x": torch.randn(SHAPE).to(fp8), "scale": torch.tensor([0.31]), "output_type": dtype},
        _verify_dequantized,
        contract,
    )
    yield Case(
        ck.stochastic_rounding_fp8,
        label,
        lambda: {
            "x": torch.randn(SHAPE).to(dtype),
            "rng": torch.randint(256, SHAPE, dtype=torch.uint8),
            "output_type": fp8,
        },
        lambda result, x, rng, output_type: assert_fp8(result, fp8_stochastic(x, rng, fp8), fp8),
        contract,
    )


def _verify_dequantized(result, x, scale, output_type):
    assert result.dtype == output_type
    assert_identical(result, (x.double() * scale.double()).float().to(output_type))


CASES = [case for wide in FLOATS.items() for narrow in FP8S.items() for case in _cases(*wide, *narrow)]
