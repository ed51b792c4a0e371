"""GroupNorm and channel RMS norm: hard statistics, strips, edge values and refusals."""

import pytest
import torch

import kitchen_core as ck
from cases.vae_conv import volume
from cases.vae_norm import (
    FORMULAS,
    GROUP,
    H3,
    RMS,
    assert_rounded_once,
    group_formula,
    rms_formula,
    stats_formula,
)
from measures import nrmse, same_bits

both_norms = pytest.mark.parametrize("function", FORMULAS, ids=["group", "rms"])


@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float32, 1e4), (torch.float16, 1e3), (torch.bfloat16, 100)]
)
def test_statistics_with_a_mean_far_from_zero(dtype, mean, backend):
    x = (volume(1, 64, 1, 24, 25, dtype=torch.float32) + mean).to(dtype)
    actual, expected = backend.run(ck.group_norm_stats3d, x, 4).double(), stats_formula(x, 4)
    torch.testing.assert_close(actual[..., 0], expected[..., 0], rtol=2e-7, atol=0)
    torch.testing.assert_close(actual[..., 1], expected[..., 1], rtol=1e-4, atol=0)


def test_statistics_with_an_outlier_first(backend):
    x = volume(1, 64, 1, 24, 25)
    x[..., 0, 0] = 60000
    torch.testing.assert_close(
        backend.run(ck.group_norm_stats3d, x, 4).double(), stats_formula(x, 4), rtol=1e-5, atol=0
    )


def test_a_constant_frame_gives_the_bias(backend):
    weight, bias = torch.randn(2, 32).half()
    for function, value in [(GROUP, 60000), (GROUP, 0), (RMS, 0)]:
        result = backend.run(function, volume(1, 32, 1, 3, 7).fill_(value), weight, bias, silu=False)
        assert same_bits(result, bias.view(1, 32, 1, 1, 1).expand_as(result))


@both_norms
@pytest.mark.parametrize("size", [1e-5, 1e4])
def test_fp16_values_whose_squares_leave_fp16(function, size, backend):
    x, weight = volume(1, 32, 1, 3, 3) * size, torch.randn(32)
    assert_rounded_once(
        backend.run(function, x, weight, eps=0), FORMULAS[function](x, weight, eps=0), x.dtype
    )


def test_strips_with_stats_have_the_bits_of_the_whole_frame(backend):
    x, weight, bias = backend.place((volume(2, 64, 2, 8, 5), *torch.randn(2, 64).half()))
    with backend.running():
        whole = ck.group_norm_silu_pad3d(x, weight, bias, pad=H3)
        stats = ck.group_norm_stats3d(x)
        out = torch.full_like(whole, torch.nan)
        for rows, target, top in [(slice(0, 3), out[:, :, :, :4], 1), (slice(3, 8), out[:, :, :, 4:], 0)]:
            pad = (1, 1, top, 1 - top, 2)
            assert (
                ck.group_norm_silu_pad3d(x[:, :, :, rows], weight, bias, pad=pad, out=target, stats=stats)
                is target
            )
        last_frame = ck.group_norm_stats3d(x[1:, :, 1:])
    assert same_bits(out, whole)
    assert same_bits(last_frame, stats[3:])
    assert whole.is_contiguous(memory_format=torch.channels_last_3d)


def test_statistics_across_frames_serve_each_frame_alone(backend):
    x, weight = backend.place(
        (volume(2, 32, 3, 2, 2) + torch.arange(3).half().view(3, 1, 1), torch.randn(32))
    )
    with backend.running():
        stats = ck.group_norm_stats3d(x, across_frames=True)
        whole = GROUP(x, weight, across_frames=True)
        assert same_bits(GROUP(x[:, :, 2:], weight, stats=stats, across_frames=True), whole[:, :, 2:])
    assert_rounded_once(whole.cpu(), group_formula(x.cpu(), weight.cpu(), across_frames=True), x.dtype)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_padding_alone_is_exact(dtype, channels, backend):
    x, limits = volume(1, channels, 1, 3, 4, dtype=dtype), torch.finfo(dtype)
    x[0, 0, 0, 1] = torch.tensor([-0.0, -torch.inf, limits.max, limits.tiny / 4])
    options = {"pad": (3, 1, 0, 2, 1), "silu": False}
    assert same_bits(backend.run(GROUP, x, **options), group_formula(x, **options).to(dtype))


def test_the_result_is_never_x(backend):
    x = backend.place(volume(1, 8, 1, 2, 2))
    with backend.running():
        assert ck.group_norm_silu_pad3d(x, silu=False).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_just_its_group_or_pixel(poison, backend):
    x, weight = volume(1, 96, 2, 3, 3), torch.randn(96)
    bad = x.clone()
    bad[0, 4, 1, 2, 1] = poison
    for function, spoilt in [(GROUP, (0, slice(3, 6), 1)), (RMS, (0, slice(None), 1, 2, 1))]:
        clean, actual = (backend.run(function, value, weight) for value in (x, bad))
        assert not actual[spoilt].isfinite().any()
        actual[spoilt] = clean[spoilt]
        assert same_bits(actual, clean)


@both_norms
def test_rows_with_a_huge_stride(function, backend):
    x, weight = volume(1, 32, 1, 3, 2), torch.randn(32)
    strides = (0, 1, 0, 2**31 + 64, 32)
    # Pages that are never touched take no memory.
    buffer = torch.empty(2 * strides[3] + 256, dtype=x.dtype, device=backend.device)
    far, out = buffer.as_strided(x.shape, strides).copy_(x), buffer.as_strided(x.shape, strides, 128)
    with backend.running():
        function(far, backend.place(weight), out=out)
    assert same_bits(out.cpu(), backend.run(function, x, weight))


@both_norms
def test_an_expanded_input(function, backend):
    x, weight = volume(1, 32, 1, 3, 1).expand(2, 32, 2, 3, 4), torch.randn(32)
    assert same_bits(backend.run(function, x, weight), backend.run(function, x.contiguous(), weight))


def test_empty_inputs_launch_nothing(backend):
    x, weight = volume(2, 32, 2, 3, 3), torch.randn(32)
    launches = len(backend.machine.launches) if backend.machine else 0
    assert backend.run(ck.group_norm_stats3d, x[:0]).shape == (0, 32, 2)
    assert backend.run(ck.group_norm_stats3d, x[:, :, :0]).shape == (0, 32, 2)
    assert backend.run(ck.group_norm_stats3d, x[:, :, :, :0]).isnan().all()
    for function in FORMULAS:
        assert backend.run(function, x[:0], weight).shape == (0, 32, 2, 3, 3)
        assert same_bits(
            backend.run(function, x[:, :, :0], weight, pad=H3), torch.zeros(2, 32, 2, 5, 5).half()
        )
    assert not backend.machine or len(backend.machine.launches) == launches


@pytest.mark.parametrize(("function", "passes"), [(GROUP, 2), (RMS, 1)], ids=["group", "rms"])
def test_x_is_read_once_and_once_more_for_frame_statistics(function, passes, simulated):
    import simulator

    x = volume(1, 128, 1, 64, 64)
    launches = simulator.count(
        simulated.name, lambda: function(x, torch.randn(128).half()), multiprocessors=1
    )
    counts = [report.launch.counts for report in launches]
    # Each thread also reads its weights and statistics, for 16 pixels.
    assert passes <= sum(count.bytes_read for count in counts) / x.nbytes < passes * 1.25
    assert counts[-1].bytes_written == x.nbytes
    assert not any(count.misaligned for count in counts)


def test_a_very_wide_rms_norm_falls_back_with_a_reason(kernel_backend, monkeypatch):
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    x = volume(1, 2056, 1, 1, 2)
    with pytest.warns(ck.FallbackWarning, match="up to 2048"):
        assert_rounded_once(RMS(kernel_backend.place(x)).cpu(), rms_formula(x), x.dtype)


@both_norms
def test_the_reference_works_in_strips(function, monkeypatch):
    monkeypatch.setattr("kitchen_core._ops.common.chunks._CHUNK_ELEMENTS", 2 * 32 * 4)
    x, weight = volume(2, 32, 2, 5, 4) + torch.arange(5).half()[:, None], torch.randn(32)
    assert_rounded_once(function(x, weight, pad=H3), FORMULAS[function](x, weight, pad=H3), x.dtype)


X, WEIGHT = volume(1, 6, 2, 3, 4), torch.ones(6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, "x is .* 5-dimensional"),
        ({"num_groups": 4}, "num_groups is 4; .* 6 channels"),
        ({"num_groups": 0}, "num_groups is 0"),
        ({"eps": -1e-6}, "eps is -1e-06"),
        ({"eps": torch.nan}, "eps is nan"),
        ({"weight": None, "bias": WEIGHT}, "bias is given without a weight"),
        ({"weight": None, "stats": torch.ones(2, 2, 2)}, "stats is given without a weight"),
        ({"weight": WEIGHT[:1]}, r"weight is of shape \(1,\)"),
        ({"bias": WEIGHT.to("meta")}, "bias is on meta"),
        ({"stats": torch.ones(1, 2, 2)}, r"stats is of shape .* \(2, 2, 2\)"),
        ({"stats": torch.ones(2, 2, 2).half()}, "stats is of dtype torch.float16"),
        ({"pad": (0, -1, 0, 0, 0)}, "pad is .* at least 0"),
        ({"pad": 1}, "pad is 1; it must be five"),
        ({"pad": (0, 0, 3, 0, 0)}, "pad is .* height 3"),
        ({"zero_pad": True, "replicate_pad": True}, "replicate_pad is set together with zero_pad"),
        ({"x": X[:, :, :0], "pad": H3, "replicate_frames": True}, "pad is .* nothing to replicate"),
        ({"out": X}, "out is a view that overlaps x"),
        ({"out": X.clone(), "pad": H3}, "out is of shape"),
    ],
)
def test_refusals(changes, message):
    valid = {GROUP: {"x": X, "weight": WEIGHT, "num_groups": 2}}
    if not changes.keys() & {"num_groups", "stats"}:
        valid[RMS] = {"x": X, "weight": WEIGHT}
    if changes.keys() <= {"x", "num_groups", "eps"}:
        valid[ck.group_norm_stats3d] = {"x": X, "num_groups": 2}
    for function, arguments in valid.items():
        with pytest.raises(ValueError, match=f"^{function.__name__}: {message}"):
            function(**arguments | changes)


@pytest.mark.parametrize("zero_pad", [False, True])
@pytest.mark.parametrize("affine", [0, 2])
def test_agrees_with_the_peer(affine, zero_pad):
    peer = pytest.importorskip("comfy_kitchen")
    x, vectors = volume(2, 64, 2, 5, 6, dtype=torch.float32), torch.randn(affine, 64)
    ours, theirs = (
        library.group_norm_silu_pad3d(x, *vectors, pad=(1, 2, 3, 0, 2), zero_pad=zero_pad)
        for library in (ck, peer)
    )
    assert ours.stride() == theirs.stride()
    assert nrmse(ours, theirs) < 1e-6
    assert nrmse(ck.group_norm_stats3d(x), peer.group_norm_stats3d(x)) < 1e-6


@pytest.mark.large
@both_norms
def test_720p_frames_past_2_to_the_31_elements(function, gpu):
    x = torch.randn(1, 20, 720, 1280, 128, dtype=torch.float16, device="cuda").movedim(4, 1).add_(30)
    weight, bias = torch.randn(2, 128, device="cuda")
    assert x.numel() > 2**31
    with gpu.running():
        result = function(x, weight, bias, pad=H3)
    assert not result[:, :, :2].any()
    for frame in (0, 18, 19):
        expected = FORMULAS[function](x[:, :, frame : frame + 1], weight, bias, pad=(1, 1, 1, 1, 0))
        torch.testing.assert_close(
            result[:, :, frame + 2 : frame + 3].double(), expected, rtol=2**-11, atol=1e-4
        )


@both_norms
def test_more_than_65535_frames(function, gpu):
    x, weight = volume(1, 32, 1, 2, 2), torch.randn(32)
    actual = gpu.run(function, x.expand(300, 32, 300, 2, 2), weight)
    assert same_bits(actual, gpu.run(function, x, weight).expand_as(actual))
