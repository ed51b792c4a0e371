"""The 2D convolution and norm: upsampling, terms for each batch item, layouts and refusals."""

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
from cases import vae_conv
from cases.vae_image import ALL, BF16, F16, formula, image, make, make_norm, verify
from kitchen_vae import _conv, _launchers
from measures import nrmse, same_bits


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_upsampling_costs_one_more_rounding(dtype, backend):
    """The sums of taps are rounded to 16 bits. Two such roundings err about sqrt(2) times as much as one."""
    x, weight = image(1, 32, 6, 5, dtype=dtype), (torch.randn(32, 32, 3, 3) / 17).to(dtype)
    expected = formula(x, weight, padding=1, upsample=True)
    actual = backend.run(ck.fp16_conv2d, x, weight, padding=1, upsample=True)
    assert nrmse(actual, expected) < 1.5 * nrmse(expected.to(dtype), expected)


def test_upsampling_never_makes_the_enlarged_tensor(kernel_backend):
    arguments = kernel_backend.place(make(32, 8, (16, 16), padding=1, upsample=True))
    with kernel_backend.running(), torch.profiler.profile(profile_memory=True) as profile:
        ck.fp16_conv2d(**arguments)
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert 8 * 32 * 32 * 2 <= max(sizes) < 4 * arguments["x"].nbytes


def test_upsampling_the_frames_of_a_video(backend):
    weight = (torch.randint(-31, 32, (8, 16, 2, 3, 3)) / 256).half()
    x, options = vae_conv.volume(2, 16, 3, 2, 3), {"padding": ((1, 0), 1, 1), "stride": (2, 1, 1)}
    actual = backend.run(ck.fp16_conv3d, x, weight, upsample=True, **options)
    vae_conv.verify(actual, functional.interpolate(x, scale_factor=(1, 2, 2)), weight, **options)


def test_upsampling_on_every_tile(gpu, monkeypatch):
    arguments = make(256, 128, (150, 171), padding=1, upsample=True, terms=ALL)
    expected = formula(**gpu.place(arguments)).cpu()
    for tile in range(_launchers.TILES):
        monkeypatch.setattr(_conv, "forced_tile", tile)
        actual = gpu.run(ck.fp16_conv2d, **arguments)
        torch.testing.assert_close(actual.double(), expected, rtol=2**-11, atol=4e-5)


def test_an_item_bias_in_fp32_keeps_its_precision(backend):
    arguments = make(8, 8, (2, 2), (1, 1), batch=2)
    arguments |= {"bias": torch.full((8,), -5000.0), "item_bias": 5000 + torch.randint(64, (2, 8)) / 64}
    verify(backend.run(ck.fp16_conv2d, **arguments), **arguments)


def test_a_timestep_costs_no_launch(simulated):
    simulated.run(ck.fp16_conv2d, **make(8, 8, (2, 2), (1, 1), batch=4, terms=("bias", "item_bias")))
    assert len(simulated.machine.launches) == 1


@pytest.mark.parametrize("upsample", [False, True])
def test_the_residual_may_be_the_output(upsample, backend):
    arguments = make(16, 8, (2, 3), batch=2, padding=1, upsample=upsample, terms=ALL)
    out = backend.place(arguments["residual"].clone())
    with backend.running():
        assert ck.fp16_conv2d(**backend.place(arguments) | {"residual": out}, out=out) is out
    verify(out.cpu(), **arguments)


def test_results_have_channels_last(backend):
    x, weight = image(2, 32, 3, 2).contiguous(), image(8, 32, 1, 1)
    assert backend.run(ck.fp16_conv2d, x, weight).stride() == (48, 1, 16, 8)
    assert backend.run(ck.group_norm_silu2d, x).stride() == (192, 1, 64, 32)


def test_the_norm_writes_into_a_view(backend):
    arguments = backend.place(make_norm((2, 32, 3, 2), vectors=(32, 32)))
    whole = backend.place(image(2, 48, 3, 2).zero_())
    with backend.running():
        ck.group_norm_silu2d(**arguments, out=whole[:, 8:40])
        expected = functional.pad(ck.group_norm_silu2d(**arguments), (0, 0, 0, 0, 8, 8))
    assert same_bits(whole, expected)


def test_an_empty_image_under_upsampling(backend):
    x, weight, bias = image(1, 8, 2, 2), image(8, 8, 3, 3), torch.randn(8).half()
    options = {"padding": 1, "upsample": True}
    assert backend.run(ck.fp16_conv2d, x[:0], weight, **options).shape == (0, 8, 4, 4)
    result = backend.run(ck.fp16_conv2d, x[:, :0], weight[:, :0], bias, **options)
    assert torch.equal(result, bias.view(1, 8, 1, 1).expand(1, 8, 4, 4))


X, WEIGHT = image(2, 8, 4, 4), image(8, 8, 3, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, :, None]}, "x is .* 4-dimensional"),
        ({"weight": WEIGHT[:, :4]}, r"weight is of shape \(8, 4, 3, 3\); .* \(K, 8, R, S\)"),
        ({"x": X[:, :, :2]}, r"weight is a kernel of \(3, 3\); .* \(2, 4\)"),
        ({"stride": (1, 1, 1)}, r"stride is \(1, 1, 1\); .* two of them"),
        ({"padding": (1, 1, 1)}, "padding is .* two items"),
        ({"residual": X}, r"residual is of shape .* \(2, 8, 2, 2\)"),
        ({"item_bias": torch.ones(8)}, r"item_bias is of shape \(8,\); .* \(2, 8\)"),
        ({"upsample": True}, r"upsample is set with .* padding \(0, 0, 0, 0\); .* padding 1"),
        ({"upsample": True, "padding": 1, "stride": 2}, "upsample is set with"),
        ({"out": X.clone()}, r"out is of shape \(2, 8, 4, 4\); .* \(2, 8, 2, 2\)"),
        ({"out": X, "padding": 1}, "out is a view that overlaps x"),
    ],
)
def test_the_convolutions_refusals(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^fp16_conv2d: {message}"):
        ck.fp16_conv2d(**{"x": X, "weight": WEIGHT} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, "x is .* 4-dimensional"),
        ({"num_groups": 3}, "num_groups is 3; .* 8 channels"),
        ({"num_groups": 0}, "num_groups is 0"),
        ({"weight": torch.ones(3, 8)}, r"weight is of shape \(3, 8\); .* \(8,\) or \(2, 8\)"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"out": X}, "out is a view that overlaps x"),
    ],
)
def test_the_norms_refusals(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^group_norm_silu2d: {message}"):
        ck.group_norm_silu2d(**{"x": X, "num_groups": 2} | changes)
