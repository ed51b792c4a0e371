"""The low-bit quantizers beyond the table of cases: their rounding, extreme values and bad arguments."""

import math

import pytest
import torch

import kitchen_core as ck
from low_bit import GGUF_IDS, gguf_values, levels, random_weight, reference, theirs
from measures import nrmse, same_bits

T = torch.tensor(2.0**-7)


def from_levels(data, steps, scales, correction, codebook, **sizes):
    return reference(
        ck.dequantize_w4a8_int8_weight,
        data,
        steps,
        scales,
        codebook,
        correction,
        output_dtype=torch.float32,
        **sizes,
    )


def with_levels(**settings):
    sizes = {"group_size": settings.get("group_size", 16)}
    return (
        lambda x, **more: ck.quantize_w4a8_int8_weight(x, **settings, **more),
        lambda *parts: from_levels(*parts, **sizes),
    )


SEEDED = {
    "w4a4": (ck.quantize_convrot_w4a4_weight, ck.dequantize_convrot_w4a4_weight),
    "w3a8": with_levels(bits=3),
    "w4a8": with_levels(),
    "w4a8-plain": with_levels(codebook=False),
    "w5a8": with_levels(bits=5, scale_dtype=torch.float32),
    "w6a8": with_levels(bits=6, group_size=32),
}
FORMATS = SEEDED | {
    "nvfp4": (
        lambda x: ck.quantize_nvfp4(x, T.to(x.device)),
        lambda q, s: ck.dequantize_nvfp4(q, T, s, torch.float32),
    ),
    "mxfp8": (ck.quantize_mxfp8, lambda q, s: ck.dequantize_mxfp8(q, s, torch.float32)),
}


def awkward():
    x = torch.randn(9, 768)
    x[1] = 0
    x[2] *= 1e-36
    x[3, :256] *= 1e-4
    x[4, 7], x[5, 300], x[6, 767] = math.nan, math.inf, -math.inf
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_row_that_was_not_finite_comes_back_so(name, backend):
    quantize, dequantize = FORMATS[name]
    x = awkward()
    values = reference(dequantize, *backend.run(quantize, x))
    assert values.isfinite().all(1).tolist() == x.isfinite().all(1).tolist()
    assert values[1:3].abs().max() < 1e-7


@pytest.mark.parametrize(("name", "seed"), [(name, 0) for name in FORMATS] + [(name, 5) for name in SEEDED])
def test_kernels_give_the_references_bits(name, seed, kernel_backend):
    x, seeded = awkward(), {"stochastic_rounding": seed} if seed else {}
    finite = x.isfinite().all(1)
    for ours, expected in zip(
        kernel_backend.run(FORMATS[name][0], x, **seeded),
        reference(FORMATS[name][0], x, **seeded),
        strict=True,
    ):
        rows = finite if ours is not None and len(ours) == len(x) else slice(None)
        assert ours is expected is None or same_bits(
            ours.view(torch.uint8).view(len(ours), -1)[rows],
            expected.view(torch.uint8).view(len(ours), -1)[rows],
        )


@pytest.mark.parametrize("name", SEEDED)
def test_stochastic_rounding_keeps_an_update_that_is_far_below_a_step(name):
    quantize, dequantize = SEEDED[name]
    old = dequantize(*quantize(torch.randn(512, 1024)))
    update = torch.randn_like(old) * 0.02
    moved = dequantize(*quantize(old + update, stochastic_rounding=3)) - old
    assert 0.85 < (moved * update).sum() / update.square().sum() < 1.15


def test_a_seed_changes_no_scale():
    x = torch.randn(8, 256)
    plain, seeded = (ck.quantize_w4a8_int8_weight(x, bits=6, stochastic_rounding=seed) for seed in (0, 9))
    assert not same_bits(plain[0], seeded[0])
    assert all(map(same_bits, plain[1:], seeded[1:]))


def test_heavy_tails_get_a_codebook_of_their_own(backend):
    x = torch.randn(64, 512)
    standard = ck.quantize_w4a8_int8_weight(x)[4]
    fitted = backend.run(ck.quantize_w4a8_int8_weight, x, group_size=256)
    assert (
        nrmse(fitted[4], theirs("quantize_w4a8_int8_weight", x, group_size=256)[4])
        < 0.01
        < nrmse(fitted[4], standard)
    )


def test_a_given_codebook_may_be_in_any_order(backend):
    x, codebook = torch.randn(4, 256), torch.linspace(-1, 1, 16)
    ordered, shuffled = (
        backend.run(ck.quantize_w4a8_int8_weight, x, codebook_tensor=each)
        for each in (codebook, codebook.flip(0))
    )
    assert same_bits(shuffled[0], ordered[0])
    assert same_bits(shuffled[4], codebook)


def test_an_asymmetric_weight_has_a_correction():
    x = torch.randn(16, 256) + 1
    ours, expected = (
        ck.quantize_w4a8_int8_weight(x, symmetric=False),
        theirs("quantize_w4a8_int8_weight", x, symmetric=False),
    )
    assert ours[4] is expected[4] is None
    assert nrmse(from_levels(*ours), from_levels(*expected)) < 0.1 * nrmse(from_levels(*expected), x) < 0.01


def test_a_tensor_of_zeros_stays_zeros_under_its_scale_of_zero(backend):
    zero = torch.tensor(0.0)
    data, scales = backend.run(ck.quantize_nvfp4, torch.zeros(16, 32), zero)
    assert not backend.run(ck.dequantize_nvfp4, data, zero, scales).any()


def test_nvfp4_rounds_ties_to_the_even_code(backend):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]]).repeat(1, 2)
    x[:, 8:] *= -1
    data, scales = backend.run(ck.quantize_nvfp4, x, torch.tensor(1.0))
    values = ck.dequantize_nvfp4(data, torch.tensor(1.0), scales)
    assert values[0, :8].tolist() == (-values[0, 8:]).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_mxfp8_reads_its_lowest_scale_as_a_number_and_its_highest_as_a_nan(backend):
    scales = ck.to_blocked(torch.tensor([[0, 255]], dtype=torch.uint8))
    values = backend.run(
        ck.dequantize_mxfp8, torch.full((1, 64), 256.0).to(torch.float8_e4m3fn), scales, torch.float32
    )
    assert values[0, 0] == 2.0**-119
    assert values[0, 32:].isnan().all()


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning:gguf.quants")
@pytest.mark.parametrize("name", GGUF_IDS)
def test_gguf_scales_of_every_finite_size(name, backend):
    blocks = torch.randint(256, random_weight(name, 16, 512).data.shape, dtype=torch.uint8)
    expected = gguf_values(blocks, GGUF_IDS[name])
    values = backend.run(ck.dequantize_gguf, blocks, GGUF_IDS[name], torch.float32)
    assert torch.equal(values.isfinite(), expected.isfinite())
    assert torch.equal(values[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("group", [4, 8])
def test_small_groups_run_on_the_reference(group):
    weight = levels(4, 3, 256, group) | {"output_dtype": torch.float32}
    assert (
        nrmse(ck.dequantize_w4a8_int8_weight(**weight), theirs("dequantize_w4a8_int8_weight", **weight))
        < 1e-6
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_empty_matrices(name, shape, backend):
    quantize, dequantize = FORMATS[name]
    parts = [part if part is None else part.cpu() for part in quantize(backend.place(torch.empty(shape)))]
    assert dequantize(*parts).shape == shape


def test_the_helpers_are_the_peers():
    scales, x = torch.randint(256, (130, 7), dtype=torch.uint8), torch.randn(3, 128)
    for flatten in (True, False):
        assert same_bits(ck.to_blocked(scales, flatten), theirs("to_blocked", scales, flatten))
    assert same_bits(ck.from_blocked(ck.to_blocked(scales), 130, 7), scales)
    assert same_bits(ck.swap_nibbles(scales), theirs("swap_nibbles", scales))
    assert nrmse(ck.rotate_int8_convrot_weight(x, 64), theirs("rotate_int8_convrot_weight", x, 64)) < 1e-6


X, BYTES = torch.zeros(2, 256), torch.zeros(2, 128, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ck.dequantize_gguf(BYTES, 16), r"ggml_type is 16; it must be one of 2 \(Q4_0\)"),
        (lambda: ck.dequantize_gguf(BYTES, 12), r"blocks is of shape \(2, 128\).* multiple of 144 bytes"),
        (lambda: ck.dequantize_gguf(X, 8), "blocks is of dtype torch.float32"),
        (lambda: ck.dequantize_nvfp4(BYTES, T, BYTES), "block_scales is of shape .* 128 x 16 elements"),
        (lambda: ck.quantize_nvfp4(X[:, :20], T), "x is of shape .* unless pad_16x"),
        (lambda: ck.quantize_nvfp4(X, X), "per_tensor_scale is of shape"),
        (lambda: ck.quantize_convrot_w4a4_weight(X, 256, 32), "quant_group_size is 32; it must be 64"),
        (lambda: ck.dequantize_convrot_w4a4_weight(BYTES, X), "scales is of shape .* N = 2"),
        (lambda: ck.quantize_w4a8_int8_weight(X, bits=7), "bits is 7; it must be 3, 4, 5 or 6"),
        (lambda: ck.quantize_w4a8_int8_weight(X, 8, bits=6), "group_size is 8; it must be a multiple of 16"),
        (lambda: ck.quantize_w4a8_int8_weight(X, bits=5, symmetric=False), "symmetric is False"),
        (
            lambda: ck.quantize_w4a8_int8_weight(X, codebook_tensor=X[0]),
            r"codebook_tensor is of shape \(256,\)",
        ),
        (
            lambda: ck.dequantize_w4a8_int8_weight(**levels(3, 2, 256) | {"codebook": None}),
            "codebook is of type",
        ),
        (
            lambda: ck.dequantize_w4a8_int8_weight(**levels(4, 2, 256) | {"group_size": 32}),
            "qdata is of shape",
        ),
        (lambda: ck.from_blocked(BYTES, 2, 4), "blocked_matrix is of shape"),
        (lambda: ck.from_blocked(BYTES, 2.0, 4), "num_rows is 2.0; it must be an integer"),
        (lambda: ck.quantize_w4a8_int8_weight(X, bits=4.0), "bits is 4.0; it must be 3, 4, 5 or 6"),
        (
            lambda: ck.quantize_w4a8_int8_weight(X, codebook=X[0, :16]),
            "codebook is a tensor.* codebook_tensor",
        ),
        (lambda: ck.dequantize_int8_embedding(X.char(), T, X[0].long(), None, 0), "group_size is None"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ck.ArgumentError, match=message):
        call()
