"""Convolution: every tile, views, edge values, refusals, memory and the launch plan."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kitchen_core as ck
from cases.vae_conv import CAUSAL, formula, make, verify, volume
from families import FAMILIES
from kitchen_vae import _conv, _launchers
from measures import nrmse, same_bits

pytestmark = pytest.mark.needs("f16", "bf16")

PORTABLE = range(_launchers.PORTABLE_TILES)
HOPPER = range(_launchers.PORTABLE_TILES, _launchers.TILES)


def run_with_guards(backend, arguments):
    """Writes into the middle of a larger tensor, and checks the rest of it."""
    n, k, d, h, w = formula(**arguments).shape
    whole = backend.place(volume(n, k + 16, d + 2, h + 2, w + 2, dtype=arguments["x"].dtype).fill_(7))
    out = whole[:, 8:-8, 1:-1, 1:-1, 1:-1]
    with backend.running():
        assert ck.fp16_conv3d(**backend.place(arguments), out=out) is out
    result = out.cpu().clone()
    out.fill_(7)
    assert (whole == 7).all()
    return result


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((64, 40, (1, 10, 13), (2, 1, 2)), {"batch": 2, "padding": ((1, 0), 0, 1)}),
        (
            (24, 131, (2, 5, 6), (1, 3, 1)),
            {"stride": (1, 2, 1), "padding": (0, 1, 0), "dtype": torch.bfloat16},
        ),
    ],
    ids=["whole-steps", "ragged-steps"],
)
def test_every_portable_tile_gives_the_same_bits(sizes, options, kernel_backend, monkeypatch):
    arguments = make(*sizes, fused=True, **options)
    results = []
    for tile in PORTABLE:
        monkeypatch.setattr(_conv, "forced_tile", tile)
        results.append(run_with_guards(kernel_backend, arguments))
    verify(results[0], **arguments)
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((128, 160, (3, 37, 45)), {"batch": 2, "padding": CAUSAL}),
        ((48, 96, (3, 70, 9)), {"dtype": torch.bfloat16}),
        ((32, 64, (5, 33, 65)), {"stride": 2, "padding": (1, (0, 1), (0, 1))}),
        ((16, 32, (40, 40, 97), (1, 2, 5)), {"stride": (1, 1, 3)}),
        ((96, 256, (2, 7, 64), (1, 1, 1)), {}),
        ((11, 35, (3, 30, 41)), {"padding": 1}),
        ((160, 48, (3, 20, 21)), {}),
    ],
)
def test_every_tile_on_hopper(sizes, options, hopper, monkeypatch):
    arguments = make(*sizes, fused=True, **options)
    for tiles in (PORTABLE, HOPPER[-1:] if sizes[1] % 32 else HOPPER):
        results = []
        for tile in tiles:
            monkeypatch.setattr(_conv, "forced_tile", tile)
            results.append(run_with_guards(hopper, arguments))
        verify(results[0], **arguments)
        assert all(same_bits(result, results[0]) for result in results)


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@given(
    st.sampled_from([2, 8, 24, 32, 64]),
    st.sampled_from([5, 32]),
    triples(1, 3),
    triples(1, 3),
    triples(0, 2),
    triples(0, 2),
    triples(0, 2),
)
def test_any_geometry(backend, channels, filters, taps, stride, before, after, more):
    extents = [max(1, t - b - a) + m for t, b, a, m in zip(taps, before, after, more, strict=True)]
    padding = tuple(zip(before, after, strict=True))
    arguments = make(channels, filters, extents, taps, stride=stride, padding=padding)
    verify(backend.run(ck.fp16_conv3d, **arguments), **arguments)


def test_the_result_has_channels_last(backend):
    arguments = make(8, 8, (2, 2, 2), (1, 1, 1))
    result = backend.run(ck.fp16_conv3d, arguments["x"].contiguous(), arguments["weight"])
    assert result.stride() == (64, 1, 32, 16, 8)


def test_a_strip_of_a_view_is_read_in_place(kernel_backend, monkeypatch):
    """What surrounds the view is NaN, so padding that read it would show."""
    arguments = make(32, 32, (2, 6, 5), (2, 3, 3), padding=((1, 0), 1, 1))
    expected = kernel_backend.run(ck.fp16_conv3d, **arguments)
    view = volume(1, 48, 4, 8, 7).fill_(torch.nan)[:, 8:40, 1:3, 1:7, 1:6].copy_(arguments["x"])
    monkeypatch.setattr("kitchen_vae._tensors.packed_copy", None)
    assert same_bits(kernel_backend.run(ck.fp16_conv3d, **arguments | {"x": view}), expected)
    strip = {"x": view[:, :, :, 2:], "padding": ((1, 0), (0, 1), 1)}
    assert same_bits(kernel_backend.run(ck.fp16_conv3d, **arguments | strip), expected[:, :, :, 3:])


def test_expanded_inputs(backend):
    arguments = make(32, 32, (1, 3, 1), (2, 2, 2), padding=1, fused=True)
    x, residual = arguments["x"].expand(2, 32, 1, 3, 4), arguments["residual"][..., :1].expand(2, 32, 2, 4, 5)
    arguments |= {"x": x, "residual": residual}
    verify(backend.run(ck.fp16_conv3d, **arguments), **arguments)


@pytest.mark.parametrize("filters", [3, 32])
def test_the_residual_may_be_the_output(filters, backend):
    arguments = make(16, filters, (1, 3, 3), (1, 1, 1), fused=True)
    out = arguments["residual"].clone()
    verify(backend.run(ck.fp16_conv3d, **arguments | {"residual": out}, out=out), **arguments)


def test_frames_with_a_huge_stride(backend):
    arguments = make(32, 32, (3, 2, 2), (2, 1, 1))
    stride = 2**31 + 64
    # Pages that are never touched take no memory.
    buffer = torch.empty(2 * stride + 512, dtype=torch.float16, device=backend.device)
    x = buffer.as_strided((1, 32, 3, 2, 2), (0, 1, stride, 64, 32)).copy_(arguments["x"])
    out = buffer.as_strided((1, 32, 2, 2, 2), (0, 1, 2 * stride, 64, 32), 256)
    with backend.running():
        ck.fp16_conv3d(x, backend.place(arguments["weight"]), out=out)
    verify(out.cpu(), **arguments)


def test_sums_bias_and_residual_stay_in_fp32(backend):
    """The sum alone, 96000, overflows fp16."""
    x, weight = volume(1, 32, 1, 1, 1).fill_(300), volume(32, 32, 1, 1, 1).fill_(10)
    bias, residual = torch.full((32,), -60000.0).half(), torch.full_like(x, -35008)
    assert (backend.run(ck.fp16_conv3d, x, weight, bias, residual) == 992).all()


@pytest.mark.parametrize("channels", [3, 48])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_just_the_windows_that_hold_it(poison, channels, backend):
    arguments = make(channels, 32, (1, 4, 4), (1, 3, 3), padding=(0, 1, 1))
    clean = backend.run(ck.fp16_conv3d, **arguments)
    arguments["x"][0, 1, 0, 0, 3] = poison
    actual = backend.run(ck.fp16_conv3d, **arguments)
    assert not actual[..., :2, 2:].isfinite().any()
    actual[..., :2, 2:] = clean[..., :2, 2:]
    assert same_bits(actual, clean)


def test_empty_inputs(backend):
    x, weight, bias = volume(1, 8, 3, 3, 3), volume(8, 8, 3, 3, 3), torch.randn(8).half()
    assert backend.run(ck.fp16_conv3d, x[:0], weight).shape == (0, 8, 1, 1, 1)
    assert backend.run(ck.fp16_conv3d, x, weight[:0]).shape == (1, 0, 1, 1, 1)
    assert same_bits(backend.run(ck.fp16_conv3d, x[:, :0], weight[:, :0], bias).flatten(), bias)
    assert same_bits(
        backend.run(ck.fp16_conv3d, x[:, :, :0], weight, bias, padding=((3, 0), 0, 0)).flatten(), bias
    )


def test_what_the_kernel_declines_falls_back_with_a_reason(kernel_backend, monkeypatch):
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    for reason, arguments in [
        ("not fp32", make(8, 8, (1, 2, 2), (1, 1, 1), dtype=torch.float32)),
        ("at most 10 taps", make(8, 8, (1, 1, 11), (1, 1, 11), padding=1)),
        ("a stride is", make(8, 8, (1, 2, 2), (1, 1, 1), stride=(1, 1, 2**31))),
    ]:
        with pytest.warns(ck.FallbackWarning, match=reason):
            result = ck.fp16_conv3d(**kernel_backend.place(arguments))
        assert nrmse(result.cpu(), formula(**arguments)) < 1e-3


def test_the_reference_works_in_pieces(monkeypatch):
    monkeypatch.setattr("kitchen_core._ops.common.chunks._CHUNK_ELEMENTS", 1)
    arguments = make(4, 5, (4, 7, 3), batch=2, stride=(2, 2, 1), padding=((4, 0), (1, 2), 1), fused=True)
    verify(ck.fp16_conv3d(**arguments), **arguments)


@pytest.mark.parametrize(
    "options", [{}, {"padding": CAUSAL, "stride": (1, 2, 2)}, {"padding": 1, "out": True}]
)
@pytest.mark.parametrize("channels", [1, 3, 32])
def test_the_reference_on_a_gpu(channels, options, gpu):
    arguments = make(channels, 32, (4, 9, 11), fused=True, **options)
    with ck.use_backend("eager"):
        result = ck.fp16_conv3d(**gpu.place(arguments))
    assert result.is_contiguous(memory_format=torch.channels_last_3d)
    assert nrmse(result.cpu(), formula(**arguments)) < 2**-11


X, WEIGHT = volume(1, 8, 3, 4, 4), volume(8, 8, 3, 3, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, "x is .* 5-dimensional"),
        ({"x": X.int()}, "x is of dtype torch.int32"),
        (
            {"weight": WEIGHT.bfloat16()},
            "weight is of dtype torch.bfloat16; it must be of dtype torch.float16",
        ),
        ({"weight": WEIGHT.to("meta")}, "weight is on meta"),
        ({"weight": WEIGHT[:, :4]}, r"weight is of shape \(8, 4, 3, 3, 3\); .* \(K, 8, T, R, S\)"),
        ({"x": X[:, :, :2]}, r"weight is a kernel of \(3, 3, 3\); .* \(2, 4, 4\)"),
        ({"bias": torch.ones(1)}, r"bias is of shape \(1,\)"),
        ({"residual": X}, r"residual is of shape .* \(1, 8, 1, 2, 2\)"),
        ({"residual": torch.ones(1, 8, 1, 2, 2)}, "residual is of dtype torch.float32"),
        ({"stride": 0}, r"stride is \(0, 0, 0\)"),
        ({"stride": (1, 1)}, r"stride is \(1, 1\)"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "same"}, "padding is 'same'"),
        ({"padding": ((1, 1, 1), 1, 1)}, "padding is .* a pair"),
        ({"out": X.clone()}, "out is of shape"),
        ({"out": torch.ones(1, 8, 1, 2, 2)}, "out is of dtype torch.float32"),
        ({"out": X[:, :, :1, :2, :2]}, "out is a view that overlaps x"),
        ({"out": torch.ones(1).half().expand(1, 8, 1, 2, 2)}, "out is a view that overlaps itself"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=f"^fp16_conv3d: {message}"):
        ck.fp16_conv3d(**{"x": X, "weight": WEIGHT} | changes)


def test_gradients_are_never_dropped_silently():
    weight = WEIGHT.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no backward pass"):
        ck.fp16_conv3d(X, weight).sum().backward()
    with pytest.raises(RuntimeError, match="weight requires grad"):
        ck.fp16_conv3d(X, weight, out=volume(1, 8, 1, 2, 2))


def test_agrees_with_the_peer():
    peer = pytest.importorskip("comfy_kitchen")
    arguments = make(16, 24, (5, 7, 7), stride=(1, 2, 2), fused=True)
    ours, theirs, exact = ck.fp16_conv3d(**arguments), peer.fp16_conv3d(**arguments), formula(**arguments)
    assert ours.stride() == theirs.stride()
    assert nrmse(ours, theirs) < 2**-11
    assert nrmse(ours, exact) <= nrmse(theirs, exact)


def plan(isa, multiprocessors, channels, filters, extents, hopper=False):
    shapes = (filters, channels, 3, 3, 3), (1, filters, *extents)
    return _launchers.plan_conv(FAMILIES[isa], multiprocessors, hopper, "f16", *shapes, (1, 1, 1))


@pytest.mark.parametrize("isa", ["gfx11", "gfx12"])
def test_each_portable_tile_is_chosen_for_some_real_layer(isa):
    layers = [
        (128, 128, (17, 256, 256)),
        (96, 96, (4, 480, 832)),
        (512, 512, (1, 16, 16)),
        (96, 3, (4, 480, 832)),
    ]
    assert [plan(isa, 32, *layer)[0] for layer in layers] == list(PORTABLE)


def test_each_hopper_tile_is_chosen_for_some_real_layer():
    layers = [
        (128, 128, (17, 256, 256)),
        (96, 96, (4, 480, 832)),
        (256, 256, (2, 64, 64)),
        (512, 512, (5, 16, 16)),
        (96, 3, (4, 480, 832)),
    ]
    assert [plan("nvidia", 132, *layer, hopper=True)[0] for layer in layers] == list(HOPPER)


def test_a_2048_pixel_decode_is_split_for_the_watchdog():
    """On the two WGPs of a Radeon 740M, at its peak of 512 multiply-adds each at 2.5 GHz."""
    _, pixels = plan("gfx11", 2, 256, 256, (4, 2048, 2048))
    assert 0.02 < pixels * 27 * 256 * 256 / (2 * 512 * 2.5e9) < 0.25


def test_a_split_convolution_gives_the_same_bits(gpu, monkeypatch):
    """The launcher is told of one multiprocessor, so that a short convolution looks long."""
    monkeypatch.setattr(_conv, "forced_tile", 0)
    x = torch.randn(1, 5, 719, 1279, 128, dtype=torch.float16, device="cuda").movedim(4, 1)
    weight = gpu.place(volume(128, 128, 3, 3, 3) / 59)
    with gpu.running() as calls:
        expected = ck.fp16_conv3d(x, weight)
    _, args, choice = calls[0]
    assert plan(choice.gpu.isa, 1, 128, 128, expected.shape[2:])[1] < expected[:, 0].numel() / 2
    actual = torch.full_like(expected, torch.nan)
    _conv.convolve(choice.gpu.plugin.gpu(replace(choice.gpu.device, multiprocessors=1)), actual, *args)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("sizes", "options", "backend_name"),
    [
        ((96, 96, (3, 130, 130)), {}, "cuda"),
        ((128, 128, (3, 130, 130)), {"padding": CAUSAL}, "cuda"),
        ((128, 128, (3, 130, 130)), {}, "eager"),
        ((96, 96, (3, 10, 10)), {}, "eager"),
        ((3, 96, (3, 130, 130)), {}, "eager"),
        ((16, 48, (3, 260, 260)), {}, "eager"),
        ((96, 96, (3, 260, 260)), {"stride": 2}, "eager"),
    ],
)
def test_the_default_on_hopper(sizes, options, backend_name, hopper):
    channels, filters, extents = sizes
    x, weight = hopper.place((volume(1, channels, *extents), volume(filters, channels, 3, 3, 3)))
    explanation = ck.explain(ck.fp16_conv3d, x, weight, **options)
    assert (explanation.backend, explanation.fallback) == (backend_name, False)


def test_the_kernel_is_the_default_on_rdna(simulated):
    assert ck.explain(ck.fp16_conv3d, X, WEIGHT).backend == "hip"


@pytest.mark.large
@pytest.mark.parametrize("tile", [-1, 0], ids=["chosen", "portable"])
def test_720p_frames_past_2_to_the_31_elements_take_no_workspace(tile, gpu, monkeypatch):
    monkeypatch.setattr(_conv, "forced_tile", tile)
    x = torch.randn(1, 20, 720, 1280, 128, dtype=torch.float16, device="cuda").movedim(4, 1)
    weight = (torch.randn(128, 128, 3, 3, 3, device="cuda") / 59).half()
    assert x.numel() > 2**31
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with gpu.running():
        result = ck.fp16_conv3d(x, weight, residual=x, padding=CAUSAL)
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + weight.nbytes + 2**21
    for frame in (2, 18, 19):
        corner = x[:, :, frame - 2 : frame + 1, -6:, -6:].cpu()
        rest = {"residual": corner[:, :, 2:, 1:, 1:], "padding": (0, (0, 1), (0, 1))}
        verify(result[:, :, frame : frame + 1, -5:, -5:].cpu(), corner, weight.cpu(), **rest)


def test_memory_returns_after_a_hundred_shapes(gpu):
    weight = gpu.place(volume(32, 32, 3, 3, 3))
    before = torch.cuda.memory_allocated()
    with gpu.running() as calls:
        for side in range(3, 103):
            x = torch.randn(1, 32, 3, side, 5, dtype=torch.float16, device="cuda")
            x = ck.group_norm_silu_pad3d(ck.fp16_conv3d(x, weight), weight[0, :, 0, 0, 0])
            x = ck.rms_norm_silu_pad3d(x)
        assert {call.choice.kernel.family for call in calls} == {"conv3d", "norm3d"}
    calls.clear()
    del x
    assert torch.cuda.memory_allocated() == before
