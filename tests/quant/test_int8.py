"""The INT8 quantizers at the edges of their range, and their stochastic rounding."""

import math
from functools import partial

import pytest
import torch

import kitchen_core as ck
from cases.quant_formulas import FLOATS, activated, assert_quantizes, hadamard, rotated
from measures import nrmse, same_bits

WIDTH = 320


def folded(input_act, group_size):
    def quantize(x):
        weight = torch.linspace(-1, 2, x.shape[-1]).to(x.device) if input_act == "rms_norm" else None
        return ck.quantize_int8_activation(x, input_act, weight, 1e-6, None, group_size)

    return quantize


# Each takes rows of 2 * WIDTH.
ROW_QUANTIZERS = {
    "rowwise": ck.quantize_int8_rowwise,
    "stochastic": partial(ck.quantize_int8_rowwise, stochastic_rounding=3),
    "convrot": partial(ck.quantize_int8_convrot_weight, group_size=64),
    **{
        f"{input_act}-{group_size}": folded(input_act, group_size)
        for input_act in ("gelu_tanh", "swiglu", "situ", "rms_norm")
        for group_size in (1, 64)
    },
}
QUANTIZERS = {**ROW_QUANTIZERS, "tensorwise": ck.quantize_int8_tensorwise}
row_quantizers = pytest.mark.parametrize("quantize", ROW_QUANTIZERS.values(), ids=ROW_QUANTIZERS)
quantizers = pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)


@quantizers
def test_the_dtype_changes_no_code(backend, quantize):
    x = torch.randn(2, 2 * WIDTH).half().bfloat16()
    q, scale = backend.run(quantize, x)
    for dtype in (torch.float16, torch.float32):
        other_q, other_scale = backend.run(quantize, x.to(dtype))
        assert torch.equal(other_q, q)
        assert torch.equal(other_scale, scale)


@pytest.mark.parametrize("input_act", [None, "rms_norm"])
def test_the_dtype_of_a_weight_or_modulation_changes_no_code(backend, input_act):
    x, weight, scale = torch.randn(3, 2 * WIDTH).bfloat16()
    for modulated in (False, True):
        narrow, mixed = (
            backend.run(
                ck.quantize_int8_activation,
                x,
                input_act,
                input_act and weight.to(dtype),
                0.0,
                scale.to(dtype) if modulated else None,
                64,
            )
            for dtype in (torch.bfloat16, torch.float32)
        )
        assert all(map(same_bits, narrow, mixed))


@row_quantizers
def test_a_row_that_is_not_finite_shows_and_harms_no_other(backend, quantize):
    clean = torch.randn(8, 2 * WIDTH).bfloat16()
    x = clean.clone()
    x[1:4, 77] = x[4:7, -1] = torch.tensor([math.nan, math.inf, -math.inf])
    (q, scale), (clean_q, clean_scale) = backend.run(quantize, x), backend.run(quantize, clean)
    assert scale[1:7].isnan().all()
    assert not q[1:7].any()
    assert torch.equal(q[::7], clean_q[::7])
    assert torch.equal(scale[::7], clean_scale[::7])


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_tensorwise_marks_the_scale_of_what_is_not_finite(backend, value):
    x = torch.ones(2, 3, 16)
    x[1, 2, 5] = value
    assert backend.run(ck.quantize_int8_tensorwise, x)[1].isnan()
    for shape in [(), (2, 3, 1), (2, 1, 16)]:
        q, scale = backend.run(ck.quantize_int8_tensorwise, x, torch.full(shape, 0.25))
        assert torch.equal(q, x.isfinite() * 4)
        assert torch.equal(scale.isnan(), (x != 1).sum_to_size(shape) > 0)


@pytest.mark.parametrize(
    ("scale", "code"), [(0.0, 0), (-0.25, -4), (math.inf, 0), (math.nan, 0), (1e-30, 127)]
)
def test_tensorwise_takes_any_scale_in_a_tensor(backend, scale, code):
    q, returned = backend.run(ck.quantize_int8_tensorwise, torch.ones(20), torch.tensor(scale))
    assert (q == code).all()
    assert same_bits(returned, torch.tensor(scale))


@quantizers
def test_zeros_give_zeros(backend, quantize):
    q, scale = backend.run(quantize, torch.zeros(2, 2 * WIDTH))
    assert not q.any()
    assert ((scale >= 1e-30) & (scale < 2e-27)).all()


def test_a_zero_row_has_no_norm_without_eps(backend):
    assert backend.run(ck.quantize_int8_activation, torch.zeros(16), "rms_norm", torch.ones(16))[1].isnan()


@pytest.mark.parametrize("largest", [1e-5, 3e-6])
@pytest.mark.parametrize("quantize", [ck.quantize_int8_rowwise, ck.quantize_int8_tensorwise])
def test_tiny_fp16_rows_keep_their_accuracy(backend, quantize, largest):
    x = torch.linspace(-largest, largest, 256).half()
    q, scale = backend.run(quantize, x)
    assert nrmse(q * scale, x) < 0.0045


def test_rotation_may_exceed_fp16(backend):
    x = (hadamard(256)[:, 37].sign() * 5000).half()
    q, scale = backend.run(ck.quantize_int8_convrot_weight, x, 256)
    assert torch.equal(q, (torch.arange(256) == 37) * 127)
    assert scale.item() == pytest.approx(80000 / 127)
    assert torch.equal(backend.run(ck.dequantize_int8_convrot_weight_dtype, q, scale, 256, 1), x)


def test_swiglu_may_exceed_fp16(backend):
    q, scale = backend.run(ck.quantize_int8_activation, torch.full((64,), 300.0).half(), "swiglu")
    assert (q == 127).all()
    assert scale.item() == pytest.approx(90000 / 127)


@pytest.mark.parametrize("input_act", ["gelu_tanh", "swiglu", "situ"])
def test_activations_are_accurate_at_every_size(backend, input_act):
    x = torch.randn(18, 128) * torch.logspace(-10, 7, 18)[:, None]
    assert_quantizes(backend.run(ck.quantize_int8_activation, x, input_act), activated(x, input_act))


def test_ties_round_to_even(backend):
    x = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5, -127])
    assert backend.run(ck.quantize_int8_rowwise, x)[0].tolist() == [127, 0, 2, 2, 0, -2, -126, -127]


@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_stochastic_rounding_keeps_whole_codes(backend, dtype):
    x = torch.full((4, 2048), 100, dtype=dtype)
    assert (backend.run(ck.quantize_int8_tensorwise, x, 1.0, 11)[0] == 100).all()
    x[:, 0] = 127
    assert torch.equal(backend.run(ck.quantize_int8_rowwise, x, 11)[0], x)


@pytest.mark.parametrize("quantize", [ck.quantize_int8_rowwise, ck.quantize_int8_tensorwise])
def test_stochastic_rounding_is_unbiased_and_independent(backend, quantize):
    x = torch.full((8, 2048), -20.25, dtype=torch.bfloat16)
    x[:, 0] = 127
    first, second, distant = (
        backend.run(quantize, x, stochastic_rounding=seed)[0][:, 1:] + 20.25 for seed in (1, 2, 2**32 + 1)
    )
    # Four standard errors.
    bound = 4 / math.sqrt(first.numel())
    assert first.mean().abs() < bound * math.sqrt(3 / 16)
    for a, b in [(first, second), (first, distant), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert (a * b).mean().abs() < bound * 3 / 16


@pytest.mark.parametrize("seed", [None, -5])
def test_only_a_positive_seed_rounds_stochastically(seed):
    x = torch.randn(2, 64)
    assert torch.equal(ck.quantize_int8_rowwise(x, seed)[0], ck.quantize_int8_rowwise(x)[0])


def test_a_weight_round_trips(backend):
    weight = torch.randn(4, 512)
    weight[:, 3] *= 100
    q, scale = backend.run(ck.quantize_int8_convrot_weight, weight, 256)
    assert nrmse(backend.run(ck.dequantize_int8_convrot_weight, q, scale, 256), weight) < 0.01


def test_larger_groups_run_on_the_reference(kernel_backend):
    x = torch.randn(2, 1024)
    with pytest.raises(ck.NoCapableBackendError, match="groups of up to 256, not 1024"):
        kernel_backend.run(ck.quantize_int8_convrot_weight, x, 1024)
    with ck.use_backend("eager"):
        assert_quantizes(ck.quantize_int8_convrot_weight(x, 1024), rotated(x, 1024))
