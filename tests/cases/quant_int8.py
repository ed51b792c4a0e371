import torch

import kitchen_core as ck
from cases import Case
from cases.quant_formulas import FLOATS, activated, assert_quantizes, assert_rounded_once, hadamard, rotated

DTYPES = list(FLOATS.values())


def _data(*shape, dtype=torch.bfloat16):
    """Rows of different sizes, so that one row's scale cannot pass for another's."""
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).mul(3).exp2()).to(dtype)


def _codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _rowwise(shape, name, seed=0, contract=False):
    return Case(
        ck.quantize_int8_rowwise,
        f"{shape}-{name}-seed{seed}",
        lambda: {"x": _data(*shape, dtype=FLOATS[name]), "stochastic_rounding": seed},
        lambda result, x, **_: assert_quantizes(result, x.double(), stochastic=seed > 0),
        contract,
    )


def _tensorwise(shape, name, seed=0, contract=False):
    return Case(
        ck.quantize_int8_tensorwise,
        f"{shape}-{name}-seed{seed}",
        lambda: {"x": _data(*shape, dtype=FLOATS[name]), "stochastic_rounding": seed},
        lambda result, x, **_: assert_quantizes(result, x.double(), stochastic=seed > 0, by_rows=False),
        contract,
    )


def _verify_given_scale(result, x, scale):
    q, returned = result
    assert torch.equal(returned, torch.as_tensor(scale).float())
    assert (q.double() - (x.double() / returned).clamp(-127, 127)).abs().max() < 0.501
    assert q.abs().max() == 127


def _given_scale(label, scale):
    return Case(
        ck.quantize_int8_tensorwise,
        label,
        lambda: {"x": _data(2, 3, 32), "scale": scale()},
        _verify_given_scale,
    )


def _dequantize(shape, scale_shape, code, contract=False):
    return Case(
        ck.dequantize_int8_simple_dtype,
        f"{shape}-by-{scale_shape}-code{code}",
        lambda: {"q": _codes(*shape), "scale": torch.rand(scale_shape), "output_dtype_code": code},
        lambda result, q, scale, **_: assert_rounded_once(result, q * scale.double(), DTYPES[code]),
        contract,
    )


def _convrot(shape, name, group_size, seed=0, contract=False):
    return Case(
        ck.quantize_int8_convrot_weight,
        f"{shape}-{name}-group{group_size}-seed{seed}",
        lambda: {
            "weight": _data(*shape, dtype=FLOATS[name]),
            "group_size": group_size,
            "stochastic_rounding": seed,
        },
        lambda result, weight, **_: assert_quantizes(
            result, rotated(weight, group_size), stochastic=seed > 0
        ),
        contract,
    )


def _dequantize_convrot(shape, scale_shape, group_size, code, contract=False):
    return Case(
        ck.dequantize_int8_convrot_weight_dtype,
        f"{shape}-by-{scale_shape}-group{group_size}-code{code}",
        lambda: {
            "q": _codes(*shape),
            "scale": torch.rand(scale_shape),
            "group_size": group_size,
            "output_dtype_code": code,
        },
        lambda result, q, scale, **_: assert_rounded_once(
            result, rotated(q, group_size) * scale.reshape(-1, 1), DTYPES[code]
        ),
        contract,
    )


def _folded(input_act, width, name, group_size, modulation=None, contract=False):
    def arguments():
        return {
            "x": _data(2, 2, width * (2 if input_act in ("swiglu", "situ") else 1), dtype=FLOATS[name]),
            "input_act": input_act,
            "input_act_weight": torch.randn(width).to(FLOATS[name]) if input_act == "rms_norm" else None,
            "input_act_eps": 0.25,
            "modulation_scale": modulation and torch.randn(1, 1, width).to(FLOATS[modulation]),
            "group_size": group_size,
        }

    return Case(
        ck.quantize_int8_activation,
        f"{input_act}-{width}-{name}-group{group_size}-modulation-{modulation}",
        arguments,
        lambda result, **given: assert_quantizes(result, activated(**given)),
        contract,
    )


CASES = [
    _rowwise((2, 3, 320), "bf16", contract=True),
    *(_rowwise((rows, 48), "fp16") for rows in (1, 63, 65)),
    _rowwise((3, 1), "fp32"),
    _rowwise((3, 250), "bf16"),
    _rowwise((272,), "fp32"),
    _rowwise((3, 250), "fp16", seed=5),
    _tensorwise((3, 45), "bf16", contract=True),
    _tensorwise((5, 1000), "fp32"),
    _tensorwise((1,), "fp16"),
    _tensorwise((3, 45), "fp16", seed=5),
    _given_scale("number", lambda: 0.01),
    _given_scale("fp64-scalar", lambda: torch.tensor(0.01).double()),
    _given_scale("fp16-scalar", lambda: torch.tensor([0.01]).half()),
    *(
        _given_scale(f"by-{shape}", lambda shape=shape: torch.rand(shape) / 100 + 0.01)
        for shape in [(2, 3, 1), (3, 1), (32,), (2, 1, 32)]
    ),
    _dequantize((3, 48), (3, 1), 2, contract=True),
    _dequantize((3, 45), (3, 1), 1),
    _dequantize((3, 45), (), 0),
    _dequantize((3, 48), (48,), 0),
    _dequantize((2, 3, 4, 16), (2, 1, 4, 1), 2),
    Case(
        ck.dequantize_int8_simple,
        "bf16-scales",
        lambda: {"q": _codes(3, 32), "scale": torch.rand(3, 1).bfloat16()},
        lambda result, q, scale: assert_rounded_once(result, q * scale.double(), torch.float32),
    ),
    _convrot((3, 512), "bf16", 256, contract=True),
    *(_convrot((3, 768), name, group) for name in FLOATS for group in (16, 64, 256)),
    *(_convrot((2, k), "bf16", 256) for k in (3072, 5376, 7168, 8192, 14336)),
    _convrot((3, 640), "fp16", 64),
    _convrot((3, 48), "fp16", 16),
    _convrot((3, 20), "fp32", 4),
    *(_convrot((3, 512), "bf16", group, seed=9) for group in (4, 64, 256)),
    Case(
        ck.quantize_and_rotate_rowwise,
        "group64",
        lambda: {"x": _data(2, 3, 128), "h": hadamard(64).bfloat16(), "group_size": 64},
        lambda result, x, **_: assert_quantizes(result, rotated(x, 64)),
    ),
    _dequantize_convrot((3, 512), (3, 1), 256, 2, contract=True),
    _dequantize_convrot((64, 64), (64,), 64, 1),
    _dequantize_convrot((3, 320), (), 16, 0),
    _dequantize_convrot((3, 20), (3, 1), 4, 2),
    Case(
        ck.dequantize_int8_convrot_weight,
        "group64",
        lambda: {"q": _codes(3, 320), "scale": torch.rand(3, 1), "group_size": 64},
        lambda result, q, scale, **_: assert_rounded_once(result, rotated(q, 64) * scale, torch.float32),
    ),
    _folded("rms_norm", 320, "bf16", 64, "fp32", contract=True),
    _folded("swiglu", 256, "fp16", 256, contract=True),
    *(
        _folded(input_act, *variant)
        for input_act in (None, "gelu_tanh", "swiglu", "situ", "rms_norm")
        for variant in [
            (512, "bf16", 256),
            (272, "fp16", 16),
            (320, "fp32", 64),
            (320, "bf16", 64, "bf16"),
            (512, "fp16", 256, "fp16"),
            (320, "fp16", 64, "bf16"),
            (48, "fp32", 16, "fp16"),
            (250, "bf16", 1, "fp32"),
        ]
    ),
]
