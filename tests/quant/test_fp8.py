"""FP8 conversion on every 16-bit input and every code, and with extreme scales."""

import math

import pytest
import torch

import kitchen_core as ck
from cases.quant_formulas import FLOATS, FP8S, assert_fp8, assert_identical, fp8_nearest, fp8_stochastic
from measures import offset, same_bits

formats = pytest.mark.parametrize("fp8", FP8S.values(), ids=FP8S)
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
ONE = torch.tensor(1.0)


def every(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def every_code(fp8):
    return torch.arange(256).to(torch.uint8).view(fp8)


def edges(fp8):
    """In fp32: every FP8 value and tie with its neighbours, and the values beyond the format."""
    values = every_code(fp8)[:128].float()
    values = torch.cat([values, (values[1:] + values[:-1]) / 2])
    beyond = torch.tensor([1e-45, 1e-38, 2**-25, 465, 61440, 65504, 65520, 3e38, math.inf, math.nan])
    values = torch.cat([values, values.nextafter(0 * ONE), values.nextafter(math.inf * ONE), beyond])
    return torch.cat([values, -values])


@formats
@halves
@pytest.mark.parametrize("scale", [1.0, 4.25 / 448])
def test_quantizes_every_16_bit_input(backend, dtype, fp8, scale):
    x, scale = every(dtype), torch.tensor(scale)
    assert_fp8(
        backend.run(ck.quantize_per_tensor_fp8, x, scale, fp8), fp8_nearest(x.float() / scale, fp8), fp8
    )


@formats
@halves
def test_rounds_every_16_bit_input_stochastically(backend, dtype, fp8):
    x, rng = every(dtype), torch.randint(256, (2**16,), dtype=torch.uint8)
    assert_fp8(backend.run(ck.stochastic_rounding_fp8, x, rng, fp8), fp8_stochastic(x, rng, fp8), fp8)


@formats
def test_rounds_every_fp16_input_with_every_byte(gpu, fp8):
    x = every(torch.float16).cuda().expand(256, -1)
    rng = torch.arange(256, device="cuda").to(torch.uint8)[:, None].expand_as(x)
    with gpu.running():
        assert_fp8(ck.stochastic_rounding_fp8(x, rng, fp8), fp8_stochastic(x, rng, fp8), fp8)


@formats
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
@pytest.mark.parametrize("view", [torch.clone, offset])
def test_dequantizes_every_code(backend, fp8, dtype, view):
    for scale in torch.tensor([1.0, -0.37, 1e-42, 3e38]):
        result = backend.run(ck.dequantize_per_tensor_fp8, view(every_code(fp8)), scale, dtype)
        assert_identical(result, (every_code(fp8).double() * scale).float().to(dtype))


@formats
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_scalar_path_gives_the_same_bits(backend, fp8, dtype):
    x = edges(fp8).to(dtype)
    rng = torch.randint(256, x.shape, dtype=torch.uint8)
    nearest = backend.run(ck.quantize_per_tensor_fp8, x, ONE, fp8)
    assert_fp8(nearest, fp8_nearest(x, fp8), fp8)
    assert same_bits(backend.run(ck.quantize_per_tensor_fp8, offset(x), ONE, fp8), nearest)
    stochastic = backend.run(ck.stochastic_rounding_fp8, x, rng, fp8)
    assert_fp8(stochastic, fp8_stochastic(x, rng, fp8), fp8)
    assert same_bits(backend.run(ck.stochastic_rounding_fp8, x, offset(rng), fp8), stochastic)


@formats
@pytest.mark.parametrize("scale", [0.3, -7.0, 1e-44, 3e-39, 1e-18, 1e18, 3e33, 3e38, math.inf, math.nan])
def test_any_scale_divides_as_fp32_does(backend, fp8, scale):
    scale = torch.tensor(scale)
    x = torch.cat([edges(fp8) * scale, edges(fp8)[::7]])
    assert_fp8(backend.run(ck.quantize_per_tensor_fp8, x, scale, fp8), fp8_nearest(x / scale, fp8), fp8)


@formats
def test_zeros_round_trip_with_their_automatic_scale(backend, fp8):
    x = torch.zeros(20, dtype=torch.bfloat16)
    scale = x.abs().max().float() / torch.finfo(fp8).max
    codes = backend.run(ck.quantize_per_tensor_fp8, x, scale, fp8)
    assert same_bits(backend.run(ck.dequantize_per_tensor_fp8, codes, scale), x)


def test_inverse_scale_may_exceed_fp16(backend):
    x = torch.tensor([0, 0.003, 0.006], dtype=torch.float16)
    scale = x.max().float() / 448
    codes = backend.run(ck.quantize_per_tensor_fp8, x, scale)
    assert codes.float().tolist() == [0, 224, 448]
    assert torch.equal(backend.run(ck.dequantize_per_tensor_fp8, codes, scale, torch.float16), x)


@formats
def test_stochastic_rounding_is_unbiased(backend, fp8):
    x = torch.tensor([1.2998046875, -37.09375, 0.0048828125, 96.0]).half()[:, None].expand(-1, 256)
    rng = torch.arange(256).to(torch.uint8).expand_as(x)
    assert torch.equal(
        backend.run(ck.stochastic_rounding_fp8, x, rng, fp8).double().mean(1), x[:, 0].double()
    )
