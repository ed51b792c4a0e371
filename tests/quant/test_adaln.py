"""The norms at the edges of their range, and on the views that models hand them."""

import math

import pytest
import torch

import kitchen_core as ck
from cases.quant_formulas import assert_adaln, assert_gated_residual, assert_rms_adaln
from measures import nrmse

NORMS = {
    "adaln": ck.adaln,
    "rms_adaln": ck.rms_adaln,
    "rms_gated_residual": lambda x, gate, residual: ck.rms_gated_residual(x, gate, residual, gate),
}
norms = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


@norms
def test_a_row_that_is_not_finite_shows_and_harms_no_other(backend, norm):
    clean, scale, shift = torch.randn(3, 5, 320).bfloat16()
    x = clean.clone()
    x[1, 0], x[2, 100], x[3, -1] = math.inf, math.nan, -math.inf
    result = backend.run(norm, x, scale, shift)
    assert result[1:4].isnan().all()
    assert torch.equal(result[::4], backend.run(norm, clean, scale, shift)[::4])


@norms
def test_zeros_give_the_shift(backend, norm):
    scale, shift = torch.randn(2, 2, 40).half()
    assert torch.equal(backend.run(norm, torch.zeros_like(shift), scale, shift), shift)


@norms
def test_squares_may_exceed_fp16(backend, norm):
    x = torch.tensor([60000.0, -60000.0]).half().repeat(128)
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    expected = backend.run(norm, x.sign(), one, zero)
    assert expected.abs().min() >= 1
    assert torch.equal(backend.run(norm, x, one, zero), expected)


@pytest.mark.parametrize("width", [250, 1024])
def test_a_large_mean_or_outlier_cancels_nothing(backend, width):
    x = torch.randn(2, width)
    x[0] += 10000
    x[1, 0] = 10000
    zero = torch.zeros(width)
    result = backend.run(ck.adaln, x, zero, zero)
    expected = torch.nn.functional.layer_norm(x.double(), (width,), eps=1e-6)
    # The mean of the first row is known to half an fp32 step at 10000, which is 5e-4, and a little more.
    assert nrmse(result[0], expected[0]) < 2e-3
    assert nrmse(result[1], expected[1]) < 1e-6


def test_reads_the_chunks_of_a_modulation_layer(backend):
    x = torch.randn(2, 7, 64).bfloat16()[:, 2:]
    shift, scale, gate = torch.randn(2, 1, 3 * 64).chunk(3, -1)
    assert_adaln(backend.run(ck.adaln, x, scale, shift), x, scale, shift)
    assert_gated_residual(backend.run(ck.rms_gated_residual, x, scale, x, gate), x, scale, x, gate)


@pytest.mark.parametrize("width", [16384, 16392, 40001])
def test_rows_too_wide_for_one_step(backend, width):
    x, scale, shift = (torch.randn(3, width) + torch.linspace(0, 3, width)).bfloat16()
    assert_adaln(backend.run(ck.adaln, x, scale, shift), x, scale, shift)
    assert_rms_adaln(backend.run(ck.rms_adaln, x, scale, shift), x, scale, shift)
    assert_gated_residual(backend.run(ck.rms_gated_residual, x, scale, shift, x), x, scale, shift, x)
