import torch

import kitchen_core as ck
from cases import Case
from cases.quant_formulas import FLOATS, assert_adaln, assert_gated_residual, assert_rms_adaln

# The shapes of x and of its two modulations, and their dtypes. The first is the contract case.
VARIANTS = [
    ((2, 3, 320), (2, 1, 320), (2, 1, 320), "bf16", "bf16"),
    ((2, 3, 1152), (1, 3, 1152), (1152,), "fp16", "fp32"),
    ((2, 3, 64), (2, 3, 64), (2, 3, 1), "fp32", "fp16"),
    ((2, 2, 3, 16), (2, 1, 3, 16), (), "bf16", "fp32"),
    ((3, 250), (250,), (3, 250), "bf16", "bf16"),
    ((3, 1), (1,), (3, 1), "fp32", "fp32"),
    ((5376,), (5376,), (5376,), "bf16", "bf16"),
]


def _cases(shape, first, second, name, modulation_name, contract):
    label = f"{shape}-{first}-{second}-{name}-{modulation_name}"

    def data(size):
        return (torch.randn(size) * 3 + 1).to(FLOATS[name])

    def modulation(size):
        return torch.randn(size).to(FLOATS[modulation_name])

    def adaln():
        return {"x": data(shape), "scale": modulation(first), "shift": modulation(second), "eps": 0.25}

    def gated():
        return {
            "activation": data(shape),
            "norm_weight": modulation(shape[-1:]),
            "residual": data(second),
            "gate": modulation(first),
        }

    yield Case(ck.adaln, label, adaln, assert_adaln, contract)
    yield Case(ck.rms_adaln, label, adaln, assert_rms_adaln, contract)
    yield Case(ck.rms_gated_residual, label, gated, assert_gated_residual, contract)


CASES = [case for variant in VARIANTS for case in _cases(*variant, contract=variant is VARIANTS[0])]
