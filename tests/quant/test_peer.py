"""Against comfy-kitchen's CPU path. The inputs are fp32, where it does not round between steps either."""

import inspect

import pytest
import torch

import kitchen_core as ck
import kitchen_quant
from cases.quant_formulas import FP8S, hadamard
from measures import nrmse, same_bits

peer = pytest.importorskip("comfy_kitchen")


def theirs(name):
    return getattr(peer, name, None) or peer.registry.get_implementation(name, backend="eager")


def assert_same_codes(ours, expected):
    """It divides by the scale and rotates by a matmul, so a value on a tie may go either way."""
    difference = (ours[0].int() - expected[0]).abs()
    assert difference.max() <= 1
    assert difference.float().mean() < 1e-3
    torch.testing.assert_close(ours[1], expected[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", [name for name in kitchen_quant.__all__ if hasattr(peer, name)])
def test_signatures(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(ck, name)) == parameters(getattr(peer, name))


@pytest.mark.parametrize("fp8", FP8S.values(), ids=FP8S)
def test_fp8(backend, fp8):
    x, scale = torch.randn(4096), torch.tensor(0.0093)
    codes = peer.quantize_per_tensor_fp8(x, scale, fp8)
    assert same_bits(backend.run(ck.quantize_per_tensor_fp8, x, scale, fp8), codes)
    restored = peer.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    assert same_bits(backend.run(ck.dequantize_per_tensor_fp8, codes, scale, torch.float32), restored)
    rng = torch.randint(256, x.shape, dtype=torch.uint8)
    ours = backend.run(ck.stochastic_rounding_fp8, x, rng, fp8)
    # It works in fp16, which moves about one code in 20000.
    assert (ours.float() != peer.stochastic_rounding_fp8(x, rng, fp8).float()).sum() <= 2


@pytest.mark.parametrize("name", ["quantize_int8_rowwise", "quantize_int8_tensorwise"])
def test_int8(backend, name):
    x = torch.randn(8, 512)
    q, scale = theirs(name)(x)
    assert_same_codes(backend.run(getattr(ck, name), x), (q, scale))
    assert same_bits(backend.run(ck.dequantize_int8_simple, q, scale), peer.dequantize_int8_simple(q, scale))


@pytest.mark.parametrize("group_size", [16, 64, 256])
def test_convrot(backend, group_size):
    x, h = torch.randn(8, 512), hadamard(group_size).float()
    q, scale = theirs("quantize_int8_convrot_weight")(x, group_size)
    assert_same_codes(backend.run(ck.quantize_int8_convrot_weight, x, group_size), (q, scale))
    name = "quantize_and_rotate_rowwise"
    assert_same_codes(backend.run(getattr(ck, name), x, h, group_size), theirs(name)(x, h, group_size))
    name = "dequantize_int8_convrot_weight"
    assert (
        nrmse(backend.run(getattr(ck, name), q, scale, group_size), theirs(name)(q, scale, group_size)) < 1e-6
    )


@pytest.mark.parametrize("input_act", ["gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_folded_activations(backend, input_act):
    """Its linear with an identity weight returns the dequantized activation."""
    x = torch.randn(8, 512 if input_act in ("swiglu", "situ") else 256)
    weight = torch.randn(256) if input_act == "rms_norm" else None
    expected = peer.int8_linear(
        x,
        torch.eye(256, dtype=torch.int8),
        torch.ones(1),
        None,
        torch.float32,
        True,
        256,
        input_act,
        weight,
        1e-6,
    )
    q, scale = backend.run(ck.quantize_int8_activation, x, input_act, weight, 1e-6, None, 256)
    assert nrmse(q * scale, expected) < 1e-3


@pytest.mark.parametrize("name", ["adaln", "rms_adaln", "rms_gated_residual"])
def test_norms(backend, name):
    x, vector = torch.randn(2, 3, 320), torch.randn(320)
    arguments = x, vector, torch.randn(2, 1, 320)
    if name == "rms_gated_residual":
        arguments = x, vector, torch.randn(2, 3, 320), torch.randn(2, 1, 320)
    assert nrmse(backend.run(getattr(ck, name), *arguments), theirs(name)(*arguments)) < 1e-6
