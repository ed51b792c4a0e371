"""Extreme values, empty and huge operands, and bad arguments."""
# ruff: noqa: E501  (the table of refusals)

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kitchen_core as ck
from cases.gemm import E4M3, assert_rounded_once, codes
from measures import VIEWS, nrmse, same_bits

ONE = torch.ones(())


def test_int8_sums_are_exact_beyond_fp32(backend):
    a = torch.full((1, 1041), 127, dtype=torch.int8)
    assert backend.run(ck.mm_int8, a, a.T).item() == 127 * 127 * 1041


def test_the_deepest_int8_product(backend):
    a = torch.full((1, 131071), -128, dtype=torch.int8)
    assert backend.run(ck.mm_int8, a, a.T).item() == 128 * 128 * 131071


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("convrot", [False, True])
def test_a_non_finite_value_spoils_its_row_alone(bad, convrot, backend):
    x, weight = torch.randn(5, 256), codes(24, 256)
    clean = backend.run(ck.int8_linear, x, weight, ONE, convrot=convrot)
    x[2, 77] = bad
    out = backend.run(ck.int8_linear, x, weight, ONE, convrot=convrot)
    assert not out[2].isfinite().any()
    assert same_bits(out[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.needs("f16", "bf16")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_nan_spoils_its_row_alone_in_16_bits(dtype, backend):
    x = torch.randn(5, 40).to(dtype)
    x[4, 39] = torch.nan
    out = backend.run(ck.fp16_linear, x, torch.randn(9, 40).to(dtype))
    assert out[4].isnan().all()
    assert out[:4].isfinite().all()


@pytest.mark.needs("f16", "bf16")
def test_every_fp8_code_has_its_value(backend):
    """Subnormals and NaN too, on either side and at every byte of a word."""
    values = torch.arange(256, dtype=torch.uint8)
    a = (
        torch.zeros(256, 16, dtype=torch.uint8)
        .scatter(1, values[:, None].long() % 13, values[:, None])
        .view(E4M3)
    )
    ones = torch.ones(1, 16).to(E4M3)
    for left, right in [(a, ones), (ones, a)]:
        out = backend.run(ck.scaled_mm_fp8, left, right.T, ONE, ONE, None, torch.float32)
        torch.testing.assert_close(out.flatten(), values.view(E4M3).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.needs("f16", "bf16")
def test_zero_fp8_operands_give_the_bias(backend):
    zeros, bias = torch.zeros(8, 32).to(E4M3), torch.randn(8)
    out = backend.run(ck.scaled_mm_fp8, zeros, zeros.T, torch.zeros(()), ONE, bias, torch.float32)
    assert torch.equal(out, bias.expand(8, 8))


@pytest.mark.needs("f16", "bf16")
def test_scaled_mm_v2_defaults_to_saturated_fp8(backend):
    a = torch.tensor([[448.0] * 16, [-448.0] * 16, [0.125] * 16]).to(E4M3)
    out = backend.run(ck.scaled_mm_v2, a, torch.ones(16, 1).to(E4M3), ONE, ONE)
    assert out.dtype == E4M3
    assert out.float().flatten().tolist() == [448, -448, 2]


@pytest.mark.needs("f16", "bf16")
def test_scaled_mm_v2_takes_torchs_recipes(backend):
    if not hasattr(torch.nn.functional, "ScalingType"):
        pytest.skip("this torch has no ScalingType")
    recipes, swizzle = torch.nn.functional.ScalingType, torch.nn.functional.SwizzleType.NO_SWIZZLE
    a, rows = torch.ones(2, 16).to(E4M3), torch.tensor([[1.0], [2.0]])
    args = (a, a.T, rows, ONE, None, torch.float32)
    out = backend.run(ck.scaled_mm_v2, *args, recipes.RowWise, recipes.TensorWise, swizzle, swizzle)
    assert out.tolist() == [[16, 16], [32, 32]]
    for recipe in (recipes.TensorWise, recipes.BlockWise1x32):
        with pytest.raises(ck.ArgumentError, match=r"scaled_mm_v2: scale_recipe_a is .*RowWise"):
            ck.scaled_mm_v2(*args, recipe)


@pytest.mark.needs("f16", "bf16")
def test_16_bit_sums_stay_in_fp32(backend):
    x = torch.ones(1, 8192, dtype=torch.float16)
    x[0, :4096] = 64
    x[0, 4096:8191] = -64
    assert backend.run(ck.fp16_linear, x, torch.ones_like(x)).item() == 65


def test_swiglu_beyond_fp16_stays_finite(backend):
    x = torch.full((1, 512), 300, dtype=torch.float16)
    weight, scale = torch.ones(8, 256, dtype=torch.int8), torch.tensor(1e-4)
    out = backend.run(ck.int8_linear, x, weight, scale, out_dtype=torch.float16, input_act="swiglu")
    assert nrmse(out, torch.full((1, 8), 300 * 300 * 256 * 1e-4)) < 1e-3


def test_a_zero_row_gives_the_bias(backend):
    bias = torch.randn(8)
    out = backend.run(ck.int8_linear, torch.zeros(1, 256), codes(8, 256), ONE, bias, torch.float32, True)
    assert torch.equal(out[0], bias)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (3, 32, 0), (3, 0, 8)])
@pytest.mark.parametrize(
    "op", ["int8_linear", pytest.param("fp16_linear", marks=pytest.mark.needs("f16", "bf16"))]
)
def test_empty_linears(op, m, k, n, backend):
    x, bias = torch.randn(m, k).bfloat16(), torch.randn(n).bfloat16()
    weights = (codes(n, k), ONE) if op == "int8_linear" else (torch.randn(n, k).bfloat16(),)
    assert same_bits(backend.run(getattr(ck, op), x, *weights, bias), bias.expand(m, n))


def test_a_lazily_negated_view(backend):
    with backend.running():
        x, weight = backend.place((torch.ones(1, 32), torch.ones(1, 32, dtype=torch.int8)))
        out = ck.int8_linear(x, weight, torch.tensor(1 + 2j, device=backend.device).conj().imag)
    assert out.item() == -64


def test_expanded_operands(backend):
    a, b = codes(1, 48).expand(5, 48), codes(48, 1).expand(48, 7)
    assert torch.equal(backend.run(ck.mm_int8, a, b).long(), a.long() @ b.long())


@pytest.mark.parametrize("pitch", [2**24 - 256, 2**24 + 2**20])
def test_rows_past_4_gib(pitch, backend):
    """The largest pitch that the kernel reads in place, and one that it copies. Few pages are touched."""
    rows, weight = codes(260, 32), codes(8, 32)
    a = torch.empty(260, pitch, dtype=torch.int8, device=backend.device)[:, :32].copy_(rows)
    assert torch.equal(backend.run(ck.mm_int8, a, weight.T).long(), rows.long() @ weight.long().T)


@pytest.mark.large
@pytest.mark.parametrize(("k", "n"), [(256, 28672), (256, 28680), (28672, 64), (28672, 72)])
def test_past_2_to_the_32_elements(k, n, gpu):
    """In the output and residual, or in the input; on Hopper's pipeline and on the portable one."""
    m = 150_001
    x, residual = (torch.randn(m, width, dtype=torch.bfloat16, device="cuda") for width in (k, n))
    weight, scale, gate = gpu.place((codes(n, k), torch.rand(n) / 100, torch.randn(n)))
    rows = [0, 74_898, 74_899, 149_796, 149_797, m - 1]
    with gpu.running():
        out = ck.int8_linear(x, weight, scale, convrot=True, residual=residual, residual_scale=gate)
        few = ck.int8_linear(
            x[rows], weight, scale, convrot=True, residual=residual[rows], residual_scale=gate
        )
    assert same_bits(out[rows], few)


sizes = st.integers(1, 70)
views = st.sampled_from(list(VIEWS.values()))
floats = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@given(m=sizes, k=st.integers(1, 300), n=sizes, left=views, right=views)
def test_mm_int8_is_exact_for_any_layout(backend, m, k, n, left, right):
    a, b = left(codes(m, k)), right(codes(n, k)).T
    assert torch.equal(backend.run(ck.mm_int8, a, b).long(), a.long() @ b.long())


@pytest.mark.needs("f16", "bf16")
@given(m=sizes, k=sizes, n=sizes, view=views, half=st.booleans(), bias_dtype=floats, scale_dtype=floats)
def test_fp16_linear_rounds_once_for_any_layout(backend, m, k, n, view, half, bias_dtype, scale_dtype):
    dtype = torch.float16 if half else torch.bfloat16
    x, weight, residual = (view(torch.randn(shape).to(dtype)) for shape in [(m, k), (n, k), (m, n)])
    bias, scale = view(torch.randn(n).to(bias_dtype)), view(torch.randn(n).to(scale_dtype))
    expected = residual + (x.double() @ weight.double().T + bias) * scale
    assert_rounded_once(backend.run(ck.fp16_linear, x, weight, bias, residual, scale), expected, dtype)


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


VALID = {
    "int8_linear": {"x": zeros(3, 250), "weight": zeros(8, 250, dtype=torch.int8), "weight_scale": ONE},
    "fp16_linear": {"x": zeros(3, 16), "weight": zeros(8, 16)},
    "mm_int8": {"a": zeros(3, 16, dtype=torch.int8), "b": zeros(16, 8, dtype=torch.int8)},
    "scaled_mm_fp8": {
        "a": zeros(3, 16, dtype=E4M3),
        "b": zeros(16, 8, dtype=E4M3),
        "scale_a": ONE,
        "scale_b": ONE,
    },
}
DEEP = zeros(1, 140000, dtype=torch.int8)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("int8_linear", {"convrot": True}, "convrot_groupsize is 256; it must be a power of 4 (4, 16, 64, 256...) that divides K = 250"),
        ("int8_linear", {"convrot": True, "convrot_groupsize": 1}, "convrot_groupsize is 1"),
        ("int8_linear", {"weight": zeros(8, 250)}, "weight is of dtype torch.bfloat16"),
        ("int8_linear", {"weight": zeros(8, 256, dtype=torch.int8)}, "weight is of shape (8, 256); it must be K = 250"),
        ("int8_linear", {"weight_scale": zeros(2)}, "weight_scale is of shape (2,); it must be of 1 or 8 elements"),
        ("int8_linear", {"weight_scale": 1.0}, "weight_scale is of type float"),
        ("int8_linear", {"bias": zeros(1)}, "bias is of shape (1,); it must be of shape (8,)"),
        ("int8_linear", {"bias": zeros(8, device="meta")}, "bias is on meta; it must be on cpu"),
        ("int8_linear", {"out_dtype": torch.int32}, "out_dtype is torch.int32"),
        ("int8_linear", {"input_act": "relu"}, "input_act is 'relu'"),
        ("int8_linear", {"weight_tiled": True}, "weight is of shape (8, 250); it must be a multiple of (256, 64)"),
        ("int8_linear", {"residual": zeros(3, 8)}, "residual_scale is of type NoneType"),
        ("int8_linear", {"residual_scale": zeros(8)}, "residual_scale is given"),
        ("int8_linear", {"residual": zeros(2, 3, 8), "residual_scale": zeros(8)}, "residual is of shape (2, 3, 8)"),
        ("int8_linear", {"residual": zeros(3, 8), "residual_scale": zeros(2, 8)}, "residual_scale is of shape (2, 8); it must be broadcastable to (3, 8)"),
        ("int8_linear", {"x": DEEP.float(), "weight": DEEP}, "weight is of shape (1, 140000); it must be at most K = 131071"),
        ("mm_int8", {"a": DEEP, "b": DEEP.T}, "b is of shape (140000, 1); it must be at most K = 131071"),
        ("mm_int8", {"a": zeros(16, dtype=torch.int8)}, "a is of shape (16,); it must be 2-dimensional"),
        ("fp16_linear", {"weight": zeros(8, 16).half()}, "weight is of dtype torch.float16"),
        ("scaled_mm_fp8", {"a": zeros(3, 16, dtype=torch.float8_e4m3fnuz)}, "a is of dtype torch.float8_e4m3fnuz"),
        ("scaled_mm_fp8", {"b": zeros(16, 8, dtype=torch.uint8)}, "b is of dtype torch.uint8"),
        ("scaled_mm_fp8", {"scale_a": zeros(2)}, "scale_a is of shape (2,); it must be one element"),
    ],
)  # fmt: skip
def test_refusals(op, change, message):
    with pytest.raises(ck.ArgumentError, match=re.escape(f"{op}: {message}")):
        getattr(ck, op)(**VALID[op] | change)


@pytest.mark.parametrize("input_act", [None, "gelu_tanh", "swiglu", "situ"])
def test_int8_linear_agrees_with_the_peer(input_act, backend):
    peer = pytest.importorskip("comfy_kitchen")
    x = torch.randn(7, 1024 if input_act in ("swiglu", "situ") else 512)
    args = (x, codes(24, 512), torch.rand(24, 1) / 100, torch.randn(24), torch.float32, True)
    options = {"input_act": input_act, "residual": torch.randn(7, 24), "residual_scale": torch.randn(24)}
    assert nrmse(backend.run(ck.int8_linear, *args, **options), peer.int8_linear(*args, **options)) < 1e-3
