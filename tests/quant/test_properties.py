"""Drawn shapes, strides, offsets and dtypes. Without an activation or norm, kernels equal the references."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import kitchen_core as ck
from cases import quant_formulas as formulas
from measures import VIEWS, same_bits

floats = st.sampled_from(list(formulas.FLOATS.values()))
fp8s = st.sampled_from(list(formulas.FP8S.values()))
leading = st.lists(st.integers(1, 3), max_size=3)
groups = st.sampled_from([4, 16, 64, 256])
seeds = st.sampled_from([0, 1, 2**40 + 3, 2**64 - 1])


def expanded(tensor):
    return tensor[:1].expand(tensor.shape) if tensor.ndim else tensor


def tensor(data, shape, dtype=None):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**32)))
    dtype = dtype or data.draw(floats)
    if dtype.is_floating_point:
        values = torch.randn(shape, generator=generator) * data.draw(st.sampled_from([1.0, 0.01, 30.0]))
    else:
        values = torch.randint(-128, 128, shape, generator=generator)
    return data.draw(st.sampled_from([torch.clone, expanded, *VIEWS.values()]))(values.to(dtype))


def broadcasting(data, shape, dtype=None):
    kept = shape[data.draw(st.integers(0, len(shape))) :]
    return tensor(data, [data.draw(st.sampled_from([size, 1])) for size in kept], dtype)


def run_exactly(backend, function, *args):
    result = backend.run(function, *args)
    with ck.use_backend("eager"):
        expected = function(*args)
    assert all(map(same_bits, result, expected)) if type(result) is tuple else same_bits(result, expected)
    return result


@given(st.data(), leading, st.integers(1, 300), fp8s, floats)
def test_fp8(backend, data, rows, width, fp8, dtype):
    x, rng = tensor(data, (*rows, width)), tensor(data, (*rows, width), torch.uint8)
    scale = x.abs().max().float() / 448
    codes = run_exactly(backend, ck.quantize_per_tensor_fp8, x, scale, fp8)
    formulas.assert_fp8(codes, formulas.fp8_nearest(x.float() / scale, fp8), fp8)
    run_exactly(backend, ck.dequantize_per_tensor_fp8, tensor(data, x.shape, fp8), scale, dtype)
    rounded = run_exactly(backend, ck.stochastic_rounding_fp8, x, rng, fp8)
    formulas.assert_fp8(rounded, formulas.fp8_stochastic(x, rng, fp8), fp8)


@given(st.data(), leading, st.integers(1, 300) | st.sampled_from([16, 272]), seeds, st.integers(0, 2))
def test_int8(backend, data, rows, width, seed, code):
    x = tensor(data, (*rows, width))
    by_rows = run_exactly(backend, ck.quantize_int8_rowwise, x, seed)
    formulas.assert_quantizes(by_rows, x.double(), stochastic=seed > 0)
    whole = run_exactly(backend, ck.quantize_int8_tensorwise, x, None, seed)
    formulas.assert_quantizes(whole, x.double(), stochastic=seed > 0, by_rows=False)
    scale = broadcasting(data, x.shape)
    run_exactly(backend, ck.quantize_int8_tensorwise, x, scale, seed)
    run_exactly(backend, ck.dequantize_int8_simple_dtype, tensor(data, x.shape, torch.int8), scale, code)


@given(st.data(), leading, groups, st.integers(1, 6), seeds, st.integers(0, 2))
def test_convrot(backend, data, rows, group_size, count, seed, code):
    x = tensor(data, (*rows, count * group_size))
    result = run_exactly(backend, ck.quantize_int8_convrot_weight, x, group_size, seed)
    formulas.assert_quantizes(result, formulas.rotated(x, group_size), stochastic=seed > 0)
    q, scale = tensor(data, x.shape, torch.int8), tensor(data, (*rows, 1))
    run_exactly(backend, ck.dequantize_int8_convrot_weight_dtype, q, scale, group_size, code)


@given(st.data(), leading, groups, st.integers(4, 7), st.booleans(), st.booleans())
def test_folded_activations(backend, data, rows, group_size, count, rotates, modulates):
    width = count * group_size
    input_act = data.draw(st.sampled_from(["none", "gelu_tanh", "swiglu", "situ", "rms_norm"]))
    x = tensor(data, (*rows, 2 * width if input_act in ("swiglu", "situ") else width))
    weight = tensor(data, (width,)) if input_act == "rms_norm" else None
    modulation = tensor(data, (count, group_size)) if modulates else None
    arguments = x, input_act, weight, 1e-6, modulation, group_size if rotates else 1
    result = backend.run(ck.quantize_int8_activation, *arguments)
    formulas.assert_quantizes(result, formulas.activated(*arguments))


@given(st.data(), leading, st.integers(1, 600) | st.sampled_from([8, 264, 512]))
def test_norms(backend, data, rows, width):
    x = tensor(data, (*rows, width))
    scale, shift = broadcasting(data, x.shape), broadcasting(data, x.shape)
    formulas.assert_adaln(backend.run(ck.adaln, x, scale, shift), x, scale, shift)
    formulas.assert_rms_adaln(backend.run(ck.rms_adaln, x, scale, shift), x, scale, shift)
    arguments = x, scale / 30, broadcasting(data, x.shape, x.dtype), shift
    formulas.assert_gated_residual(backend.run(ck.rms_gated_residual, *arguments), *arguments)
