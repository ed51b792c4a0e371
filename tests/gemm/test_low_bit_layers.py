"""Which kernels a packed weight reaches, and that no path changes its result."""

import math

import pytest
import torch

import kitchen_core as ck
from families import multiplies
from kitchen_core._ops.gemm import packed_layer
from kitchen_core._sdk import Activation, expand, packed_int8_product, packed_linear, quantize_input
from low_bit import levels, random_weight, reference
from measures import nrmse, same_bits


def kernels(simulated, function, *args, **kwargs):
    before = len(simulated.machine.launches)
    simulated.run(function, *args, **kwargs)
    return [launch.kernel for launch in simulated.machine.launches[before:]]


@pytest.mark.parametrize("rows", [1, 8, 9])
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_levels_are_int8_linear_bit_for_bit(bits, rows, backend):
    x, weight = torch.randn(rows, 512).bfloat16(), levels(bits, 24, 512)
    terms = {"bias": torch.randn(24), "residual": x[:, :24], "residual_scale": torch.randn(24)}
    packed = random_weight(f"w{bits}a8", 24, 512)._replace(
        data=weight["qdata"], scales=weight["s_rel"], extra=weight["codebook"]
    )
    codes = reference(expand, packed, torch.int8)
    expected = backend.run(ck.int8_linear, x, codes, weight["s_channel"], convrot=True, **terms)
    assert same_bits(backend.run(ck.w4a8_int8_linear, x, **weight, **terms), expected)


def test_few_rows_read_only_the_packed_bytes(simulated):
    blocks = random_weight("Q4_K", 64, 512).data
    assert kernels(simulated, ck.gguf_linear, torch.randn(8, 512).half(), blocks, 12) == ["gemv_floats"]
    assert kernels(simulated, ck.gguf_linear, torch.randn(9, 512).half(), blocks, 12)[0] == "expand_floats"
    assert kernels(simulated, ck.w4a8_int8_linear, torch.randn(8, 512), **levels(4, 64, 512))[1:] == [
        "gemv_integers"
    ]


def test_w4a4_takes_the_int4_instruction_where_there_is_one(simulated):
    x, weight = torch.randn(300, 512).bfloat16(), (random_weight("int4", 136, 512).data, torch.rand(136))
    native = "i4" in multiplies(simulated.name)
    assert kernels(simulated, ck.convrot_w4a4_linear, x, *weight)[-1].startswith(
        "gemm_i4" if native else "gemm_i8"
    )
    assert (
        nrmse(
            simulated.run(ck.convrot_w4a4_linear, x, *weight), reference(ck.convrot_w4a4_linear, x, *weight)
        )
        < 1e-3
    )


@pytest.mark.parametrize("tile", [0, 2])
def test_w4a4_is_exact_where_its_rows_are_staggered(tile, kernel_backend, monkeypatch):
    monkeypatch.setattr("kitchen_gemm._gemm.forced_tile", tile)
    x, weight = (
        torch.randn(17, 4096).half(),
        (random_weight("int4", 264, 4096).data, torch.full((264,), 2.0**-9)),
    )
    assert same_bits(
        kernel_backend.run(ck.convrot_w4a4_linear, x, *weight), reference(ck.convrot_w4a4_linear, x, *weight)
    )


@pytest.mark.parametrize("packing", ["Q5_K", "nvfp4", "mxfp8", "awq", "w4a8"])
def test_a_large_weight_goes_in_pieces_to_the_same_result(packing, backend, monkeypatch):
    n, k = 600, 256
    x, weight = torch.randn(2, 9, k).bfloat16(), random_weight(packing, n, k)
    terms = torch.randn(n), torch.bfloat16, torch.randn(2, 9, n).bfloat16(), torch.randn(2, 1, n)
    low_rank = torch.randn(8, k), torch.randn(n, 8).bfloat16()
    row_scales = torch.rand(n) / 99 if weight.is_integer else None

    def both(x, weight, row_scales, terms, low_rank):
        codes = quantize_input(Activation(x, group_size=256))
        floats = x if weight.is_integer else packed_linear(x, weight, terms[0], torch.bfloat16)
        return packed_int8_product(codes, weight, row_scales, *terms, low_rank), floats

    whole = backend.run(both, x, weight, row_scales, terms, low_rank)
    monkeypatch.setattr(packed_layer, "SCRATCH_BYTES", 256 * k)
    with backend.running() as calls:
        pieces = both(*backend.place((x, weight, row_scales, terms, low_rank)))
    assert {len(call.args[0]) for call in calls if call.op.name.endswith("_packed")} == {256, 88}
    for ours, expected in zip(pieces, whole, strict=True):
        assert nrmse(ours.cpu(), expected) < 1e-4


def test_a_corrected_weight_goes_in_pieces_too(backend, monkeypatch):
    x, weight = (
        torch.randn(3, 256).bfloat16(),
        levels(4, 300, 256) | {"correction": torch.randn(16, 300) / 50},
    )
    whole = backend.run(ck.w4a8_int8_linear, x, **weight)
    monkeypatch.setattr(packed_layer, "SCRATCH_BYTES", 5 * 256 * 256)
    with backend.running() as calls:
        pieces = ck.w4a8_int8_linear(backend.place(x), **backend.place(weight))
    assert [len(call.args[0]) for call in calls if call.op.name == "expand_packed"] == [256, 44]
    assert same_bits(pieces.cpu(), whole)


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("packing", ["nvfp4", "svdquant"])
@pytest.mark.parametrize("recode", [False, True])
def test_a_factor_for_each_column(packing, rows, recode, backend):
    x, plain, columns = torch.randn(rows, 128).half(), random_weight(packing, 16, 128), torch.rand(128) + 0.5
    values = reference(expand, plain, torch.float32) * columns ** (-1 if packing == "svdquant" else 1)
    result = backend.run(packed_linear, x, plain._replace(columns=columns), None, torch.float16, recode)
    assert nrmse(result, x.float() @ values.T) < (0.015 if recode else 1e-3)


@pytest.mark.parametrize("rows", [3, 12])
def test_a_nan_stays_in_its_row(rows, backend):
    x = torch.randn(rows, 256).bfloat16()
    x[1, 255] = math.nan
    for result in (
        backend.run(ck.gguf_linear, x, random_weight("Q8_0", 8, 256).data, 8),
        backend.run(ck.convrot_w4a4_linear, x, random_weight("int4", 8, 256).data, torch.rand(8)),
        backend.run(ck.w4a8_int8_linear, x, **levels(4, 8, 256)),
    ):
        assert result.isnan().sum(1).tolist() == [8 * (row == 1) for row in range(rows)]


@pytest.mark.parametrize(("m", "k", "n"), [(0, 256, 8), (3, 256, 0), (3, 0, 8), (12, 0, 8)])
def test_empty_layers(m, k, n, backend):
    x, bias = backend.place((torch.randn(m, k).half(), torch.randn(n).half()))
    blocks, nibbles, scales = backend.place(
        (random_weight("Q4_K", n, k).data, random_weight("int4", n, k).data, torch.ones(n))
    )
    for result in (ck.gguf_linear(x, blocks, 12, bias), ck.convrot_w4a4_linear(x, nibbles, scales, bias)):
        assert torch.equal(result, bias.expand(m, n))


X = torch.zeros(2, 256)
AWQ = random_weight("awq", 8, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ck.gguf_linear(X, random_weight("Q4_K", 8, 512).data, 12),
            "gguf_linear: x is of shape .* K = 512",
        ),
        (
            lambda: ck.gguf_linear(X, random_weight("Q4_K", 8, 256).data, 12, X[0]),
            "gguf_linear: bias is of shape",
        ),
        (
            lambda: ck.gemv_awq_w4a16(X, AWQ.data.int(), AWQ.scales, AWQ.extra),
            "qweight is of dtype torch.int32",
        ),
        (lambda: ck.gemv_awq_w4a16(X, AWQ.data, AWQ.scales.T, AWQ.extra), r"wscales is of shape \(8, 4\)"),
        (lambda: ck.convrot_w4a4_linear(X, AWQ.data, X[0, :8], linear_dtype="fp8"), "linear_dtype is 'fp8'"),
        (lambda: ck.w4a8_int8_linear(X, **levels(4, 8, 256), mma_packed=True), "mma_packed is True"),
        (lambda: ck.gemv_awq_w4a16(X, AWQ.data, AWQ.scales, AWQ.extra, recode="no"), "recode is 'no'"),
        (lambda: ck.gguf_linear(X, random_weight("Q4_K", 8, 256).data, 12, recode="no"), "recode is 'no'"),
        (
            lambda: ck.scaled_mm_svdquant_w4a4(AWQ.data, AWQ.data, AWQ.scales, AWQ.scales, X, X[0, :8]),
            "lora_up is of shape .* 2-dimensional",
        ),
        (lambda: ck.quantize_svdquant_w4a4(X, X[0], X), r"lora_down is of shape \(2, 256\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ck.ArgumentError, match=message):
        call()
