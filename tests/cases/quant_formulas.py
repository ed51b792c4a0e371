"""The quantizers and norms in float64, from their definitions, and what a right result must satisfy."""

import math

import torch

from measures import ROUNDING

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FP8S = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# Mantissa bits, the least normal exponent, and the largest value.
_FP8_FORMATS = {torch.float8_e4m3fn: (3, -6, 448.0), torch.float8_e5m2: (2, -14, 57344.0)}


def _fp8_step(magnitude, dtype):
    mantissa_bits, least_exponent, _ = _FP8_FORMATS[dtype]
    return torch.exp2(
        (torch.frexp(magnitude).exponent - 1).clamp_min(least_exponent).double() - mantissa_bits
    )


def fp8_nearest(values, dtype):
    magnitude = values.double().abs().clamp_max(_FP8_FORMATS[dtype][2])
    step = _fp8_step(magnitude, dtype)
    return ((magnitude / step).round() * step).copysign(values.double())


def fp8_stochastic(x, rng, dtype):
    half = x.half().double()
    magnitude = half.abs().clamp_max(_FP8_FORMATS[dtype][2])
    step = _fp8_step(magnitude, dtype)
    rounded = (magnitude / step + rng.double() / 256).floor() * step
    return torch.where(half < 0, -rounded, rounded)


def assert_identical(actual, expected):
    """Equal values, zeros of the same sign, and NaN in the same places."""
    actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def assert_fp8(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_identical(actual, expected)
    assert (actual.view(torch.uint8)[expected.isnan()] == 0x7F).all()


def hadamard(size):
    index = torch.arange(size)
    flips = torch.zeros(size, size)
    for digit in range(round(math.log(size, 4))):
        digits = index // 4**digit % 4
        flips += digits[:, None] + digits == 3
    return (-1.0) ** flips.double() / math.sqrt(size)


def rotated(x, group_size):
    return (x.double().unflatten(-1, (-1, group_size)) @ hadamard(group_size)).flatten(-2)


def rms(x, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def activated(
    x, input_act=None, input_act_weight=None, input_act_eps=0.0, modulation_scale=None, group_size=1
):
    z = x.double()
    left, right = z.tensor_split(2, -1)
    if input_act == "gelu_tanh":
        z = z / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
    elif input_act == "swiglu":
        z = left * left.sigmoid() * right
    elif input_act == "situ":
        z = 25 * torch.tanh(left / 25) * 4 * torch.tanh(right / 4) * right.sigmoid()
    elif input_act == "rms_norm":
        z = rms(z, input_act_eps) * input_act_weight.double().flatten()
    if modulation_scale is not None:
        z = z * (1 + modulation_scale.double().flatten())
    return rotated(z, group_size)


def assert_quantizes(result, exact, *, stochastic=False, by_rows=True):
    """Each code is the nearest one, or a neighbour if stochastic, up to fp32's error in `exact`."""
    q, scale = result
    largest = exact.abs().amax(-1, keepdim=True) if by_rows else exact.abs().amax()
    assert (q.dtype, q.shape, scale.dtype) == (torch.int8, exact.shape, torch.float32)
    torch.testing.assert_close(scale.double(), (largest / 127).clamp_min(1e-30), rtol=1e-5, atol=0)
    assert (q.double() - exact / largest.clamp_min(127e-30) * 127).abs().max() < (
        1.002 if stochastic else 0.502
    )
    assert q.min() >= -127


def assert_rounded_once(actual, exact, dtype, magnitude=0.0):
    """`magnitude` is the size of the terms whose fp32 errors add up in `exact`."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    finfo = torch.finfo(dtype)
    bound = ROUNDING[dtype] * exact.abs().clamp_min(finfo.smallest_normal) + 2.0**-20 * magnitude
    assert ((actual.double() - exact).abs() <= bound + 2.0**-24 * exact.abs()).all()


def assert_adaln(result, x, scale, shift, eps=1e-6, *, centre=True):
    exact = x.double()
    norm = rms(exact - exact.mean(-1, keepdim=True) if centre else exact, eps)
    # The mean is rounded to fp32, at the size of the largest value.
    spread = exact.var(-1, correction=0, keepdim=True).add(eps).sqrt()
    size = norm.abs() + centre * exact.abs().amax(-1, keepdim=True) / spread / 4
    factor = 1 + scale.double()
    assert_rounded_once(result, norm * factor + shift, x.dtype, size * factor.abs() + shift.abs())


def assert_rms_adaln(result, x, scale, shift, eps=1e-6):
    assert_adaln(result, x, scale, shift, eps, centre=False)


def assert_gated_residual(result, activation, norm_weight, residual, gate, eps=1e-5):
    update = rms(activation, eps) * norm_weight * gate
    assert_rounded_once(result, residual + update, activation.dtype, update.abs() + residual.abs())
