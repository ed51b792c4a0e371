"""The plan of the row kernels, and that no plan changes a result."""

import pytest
import torch

import kitchen_core as ck
from cases.quant_formulas import activated, assert_quantizes, assert_rounded_once, rotated
from kitchen_quant import _operands, _plan
from kitchen_quant._plan import MOST_THREADS, NORM_RUN, QUANTIZER_RUN, SEGMENT, plan_rows, plan_with
from measures import offset, same_bits

MODEL_WIDTHS = (3072, 5376, 7168, 8192, 14336)
WIDTHS = (1, 16, 250, 257, 640, 1152, *MODEL_WIDTHS, 28672, 32768, 32769, 65536, 2**28)


def steps(plan):
    return -(-plan.width // (plan.teams_per_row * SEGMENT))


@pytest.mark.parametrize("run", [QUANTIZER_RUN, NORM_RUN])
@pytest.mark.parametrize("width", WIDTHS)
def test_plans_are_legal_and_split_a_row_by_its_width_alone(width, run):
    plans = [
        plan_rows(rows, width, run, multiprocessors)
        for rows in (1, 63, 1024, 30000, 2**28)
        for multiprocessors in (1, 2, 16, 32, 48, 132)
    ]
    assert len({plan.teams_per_row for plan in plans}) == 1
    for plan in plans:
        teams = plan.teams_per_row * plan.rows_per_block
        assert plan.threads % 32 == 0
        assert 0 <= plan.threads - teams * 64 // run < 32
        assert plan.threads <= MOST_THREADS
        assert 0 <= plan.width - width < run
        assert plan.width % run == 0
        # The kernel divides by multiplying.
        reciprocal = -(-(2**16) // plan.teams_per_row)
        assert all(team * reciprocal >> 16 == team // plan.teams_per_row for team in range(128))


@pytest.mark.parametrize("multiprocessors", [16, 48, 132])
@pytest.mark.parametrize("width", MODEL_WIDTHS)
def test_model_widths_are_read_once_by_full_waves(width, multiprocessors):
    for run in (QUANTIZER_RUN, NORM_RUN):
        plan = plan_rows(30000, width, run, multiprocessors)
        assert steps(plan) == 1
        assert plan.rows_per_block * width / (plan.threads * 4 * run) >= 0.875


def test_short_inputs_give_each_row_a_block():
    assert plan_rows(64, 3072, QUANTIZER_RUN, 32).rows_per_block == 1
    assert plan_rows(6304, 3072, QUANTIZER_RUN, 32).rows_per_block == 2


def test_only_rows_beyond_a_blocks_registers_take_more_steps():
    assert [steps(plan_rows(9, k, QUANTIZER_RUN, 32)) for k in (28672, 32768, 32784, 65536)] == [1, 1, 2, 2]


def test_views_that_two_strides_reach_are_read_in_place():
    x = torch.zeros(2, 9, 3, 64)
    for view, full in [
        (x[:, 2:, 0], (2, 7, 64)),
        (x[..., 16:48], (2, 9, 3, 32)),
        (x[:, :1, 1], (2, 9, 64)),
        (x[0, :, 0], (2, 9, 64)),
        (x[0].transpose(0, 1), (3, 9, 64)),
    ]:
        assert _operands.rows_of(view, full, full[-1])[0] is view


def force(monkeypatch, teams_per_row, rows_per_block):
    def plan(rows, width, run, _multiprocessors):
        return plan_with(rows, width, run, teams_per_row, rows_per_block)

    monkeypatch.setattr(_plan, "plan_rows", plan)


# For rows of 5 segments: waves that span rows, a last block with rows missing, idle teams, and 2 to 5 steps.
FORCED = [(5, 3), (5, 12), (7, 1), (3, 2), (1, 5)]


@pytest.mark.parametrize("input_act", ["none", "gelu_tanh", "swiglu", "situ", "rms_norm"])
@pytest.mark.parametrize(("width", "group_size"), [(1280, 256), (1088, 64), (1040, 1)])
def test_no_plan_changes_a_code(kernel_backend, monkeypatch, input_act, width, group_size):
    x = torch.randn(4, width * (2 if input_act in ("swiglu", "situ") else 1)).bfloat16()
    weight = torch.randn(width) if input_act == "rms_norm" else None
    arguments = x, input_act, weight, 1e-6, torch.randn(width).half(), group_size
    q, scale = kernel_backend.run(ck.quantize_int8_activation, *arguments)
    assert_quantizes((q, scale), activated(*arguments))
    for teams_per_row, rows_per_block in FORCED:
        force(monkeypatch, teams_per_row, rows_per_block)
        forced_q, forced_scale = kernel_backend.run(ck.quantize_int8_activation, *arguments)
        assert torch.equal(forced_q, q)
        # A split that plan_rows never makes for this width would add the norm's squares in another order.
        reordered = input_act == "rms_norm" and teams_per_row < 5
        torch.testing.assert_close(forced_scale, scale, rtol=1e-6 if reordered else 0, atol=0)


def test_no_plan_changes_the_other_results(kernel_backend, monkeypatch):
    x, scale, shift = torch.randn(3, 4, 1088).bfloat16()

    def results():
        q, scales = kernel_backend.run(ck.quantize_int8_convrot_weight, x, 64, 5)
        return [q, kernel_backend.run(ck.dequantize_int8_convrot_weight, q, scales, 64)]

    def norms():
        return [kernel_backend.run(norm, x, scale, shift) for norm in (ck.adaln, ck.rms_adaln)]

    expected, expected_norms = results(), norms()
    for teams_per_row, rows_per_block in FORCED:
        force(monkeypatch, teams_per_row, rows_per_block)
        assert all(map(same_bits, results(), expected))
        if teams_per_row >= 5:
            assert all(map(same_bits, norms(), expected_norms))


@pytest.mark.parametrize("width", [28672, 65536, 65792])
def test_wide_rows_have_the_references_codes(kernel_backend, width):
    x = torch.randn(2, width).bfloat16()
    x[0, 5] = x[1, -5] = 300
    q, scale = kernel_backend.run(ck.quantize_int8_convrot_weight, x, 256)
    assert_quantizes((q, scale), rotated(x, 256))
    with ck.use_backend("eager"):
        assert torch.equal(q, ck.quantize_int8_convrot_weight(x, 256)[0])
    assert torch.equal(kernel_backend.run(ck.quantize_int8_convrot_weight, offset(x), 256)[0], q)
    restored = kernel_backend.run(ck.dequantize_int8_convrot_weight, q, scale, 256)
    assert_rounded_once(restored, rotated(q, 256) * scale, torch.float32)
