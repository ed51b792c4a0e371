"""Loose arguments that comfy-kitchen's PyTorch path takes: Kitchen takes them too, to the same result."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kitchen_core as ck
from measures import nrmse, same_bits

peer = pytest.importorskip("comfy_kitchen")


def half(*shape):
    return torch.randn(shape).half()


def layer():
    return {
        "weight": torch.randint(-127, 128, (16, 64), dtype=torch.int8),
        "weight_scale": torch.rand(16) / 500,
    }


def terms():
    return {"x": half(2, 3, 64), "bias": half(16), "residual": half(2, 3, 16), "residual_scale": half(16)}


def rope():
    return {"x": half(1, 2, 4, 16), "freqs_cis": torch.randn(1, 1, 4, 8, 2, 2)}


PLAIN = {
    "int8_linear": lambda: terms() | layer() | {"out_dtype": torch.float16},
    "int8_linear_rms_modulated": lambda: (
        layer() | {"x": half(3, 64), "norm_weight": half(64), "norm_eps": 1e-6, "modulation_scale": half(64)}
    ),
    "fp16_linear": lambda: terms() | {"weight": half(16, 64) / 8},
    "adaln": lambda: {"x": half(3, 64), "scale": half(64), "shift": half(64)},
    "rms_gated_residual": lambda: {
        "activation": half(3, 64) / 4096,
        "norm_weight": half(64),
        "residual": half(3, 64),
        "gate": half(64),
    },
    "apply_rope1": rope,
    "rms_rope1": lambda: rope() | {"scale": half(16)},
    "dequantize_per_tensor_fp8": lambda: {"x": half(3, 64).to(torch.float8_e4m3fn)},
    "stochastic_rounding_fp8": lambda: {"x": half(3, 64)},
    "quantize_int8_rowwise": dict,
}
TERMS = {
    "gate with leading ones": lambda: {"residual_scale": half(1, 1, 1, 16)},
    "gate by batch item": lambda: {"residual_scale": half(2, 1, 16)},
    "gate by token": lambda: {"residual_scale": half(2, 3, 16)},
    "one gate": lambda: {"residual_scale": half()},
    "float64 gate": lambda: {"residual_scale": half(16).double()},
    "fp32 residual": lambda: {"residual": torch.randn(2, 3, 16)},
    "shared residual": lambda: {"residual": half(3, 16), "residual_scale": half(2, 1, 16)},
    "bias as a row": lambda: {"bias": half(1, 16)},
}
LOOSE = [
    *((name, label, change) for name in ("int8_linear", "fp16_linear") for label, change in TERMS.items()),
    ("int8_linear", "bias as a column", lambda: {"bias": half(16, 1)}),
    ("int8_linear", "float64 result", lambda: {"out_dtype": torch.float64}),
    (
        "int8_linear",
        "no eps",
        lambda: {"input_act": "rms_norm", "input_act_weight": half(64), "input_act_eps": None},
    ),
    ("int8_linear_rms_modulated", "default norm", lambda: {"norm_weight": None, "norm_eps": None}),
    (
        "fp16_linear",
        "bias by batch item",
        lambda: {"bias": half(2, 1, 16), "residual": None, "residual_scale": None},
    ),
    ("adaln", "eps as a tensor", lambda: {"eps": torch.tensor(0.5)}),
    ("rms_gated_residual", "default norm", lambda: {"norm_weight": None, "eps": None}),
    ("rms_gated_residual", "fp32 residual", lambda: {"residual": torch.randn(3, 64)}),
    ("apply_rope1", "leading ones", lambda: {"freqs_cis": torch.randn(1, 1, 1, 4, 8, 2, 2)}),
    ("rms_rope1", "no scale", lambda: {"scale": None, "epsilon": torch.tensor(0.5)}),
    ("dequantize_per_tensor_fp8", "16-bit scale", lambda: {"scale": torch.tensor(0.3).half()}),
    ("stochastic_rounding_fp8", "shared noise", lambda: {"rng": torch.randint(256, (64,)).byte()}),
    ("quantize_int8_rowwise", "no axis", lambda: {"x": half()}),
]


@pytest.mark.parametrize(("name", "change"), [pytest.param(n, c, id=f"{n}-{label}") for n, label, c in LOOSE])
def test_the_peers_result(name, change, backend):
    arguments = PLAIN[name]() | change()
    results = backend.run(getattr(ck, name), **arguments), getattr(peer, name)(**arguments)
    for ours, theirs in zip(*map(tree_leaves, results), strict=True):
        assert ours.dtype == theirs.dtype
        assert ours.numel() == theirs.numel()
        assert nrmse(ours.flatten(), theirs.flatten()) < 0.02


@pytest.mark.parametrize("change", TERMS.values(), ids=TERMS)
def test_any_terms_are_rounded_once(change, backend):
    arguments = PLAIN["int8_linear"]() | change()
    bias, residual, gate = (arguments[name].float() for name in ("bias", "residual", "residual_scale"))
    product = [arguments[name] for name in ("x", "weight", "weight_scale")]
    exact = residual + (backend.run(ck.int8_linear, *product, None, torch.float32) + bias) * gate
    assert nrmse(backend.run(ck.int8_linear, **arguments), exact.half().view(2, 3, 16)) < 1e-4


def test_a_number_in_a_tensor_is_read_at_each_call(kernel_backend):
    x, eps = kernel_backend.place((half(3, 64), torch.tensor(0.5)))
    for value in (0.5, 0.5, 2.0):
        assert same_bits(ck.adaln(x, x[0], x[1], eps.fill_(value)), ck.adaln(x, x[0], x[1], value))


def test_a_linear_follows_autocast(backend):
    x, weight, bias = backend.place((torch.randn(3, 64), torch.randn(16, 64), torch.randn(16)))
    with torch.autocast(backend.device.type, torch.float16), backend.running():
        out = ck.fp16_linear(x, weight, bias)
    assert same_bits(out.cpu(), backend.run(ck.fp16_linear, x.half(), weight.half(), bias))


def test_a_float64_linear():
    x, weight = torch.randn(2, 16, 64, dtype=torch.float64)
    torch.testing.assert_close(ck.fp16_linear(x, weight), peer.fp16_linear(x, weight), atol=1e-4, rtol=0)


def test_the_rotation_that_is_given_is_the_one_used(backend):
    x, h = half(4, 32), torch.linalg.qr(torch.randn(16, 16))[0]
    codes, scales = backend.run(ck.quantize_and_rotate_rowwise, x, h, 16)
    assert nrmse(codes * scales, (x.float().view(4, 2, 16) @ h).view(4, 32)) < 0.01
