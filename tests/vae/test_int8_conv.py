"""The INT8 convolution: exact sums on every tile, the patches' scales, edge values and refusals."""

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
from cases.vae_image import (
    ALL,
    BF16,
    F16,
    FP32,
    formula,
    image,
    make,
    make_int8,
    make_norm,
    norm_formula,
    verify_patches,
    with_terms,
)
from families import FAMILIES
from kitchen_core._ops.vae.int8_image import codes_shape
from kitchen_vae import _int8, _launchers
from measures import ROUNDING, nrmse, same_bits


def random_image(batch, channels, height, width, dtype):
    codes = torch.randint(-127, 128, codes_shape(batch, channels, height, width), dtype=torch.int8)
    return ck.Int8Image(codes, torch.rand(codes.shape[:3]) / 32, height, width, dtype)


def exact(x, weight, weight_scale, upsample=False, **terms):
    """Patch by patch, in float64."""
    batch, down, across, rows, columns, _ = x.codes.shape
    patches = (x.codes.double() * x.scales[..., None, None, None]).flatten(0, 2).movedim(3, 1)
    filters = (weight.double() * weight_scale[..., None, None, None]).movedim(4, 2)
    phases = []
    for phase, taps in enumerate(filters):
        sums = functional.conv2d(patches[:, :, phase // 2 :, phase % 2 :], taps)[
            ..., : rows - 2, : columns - 2
        ]
        whole = sums.unflatten(0, (batch, down, across)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        phases.append(whole[..., : x.height, : x.width])
    return with_terms(functional.pixel_shuffle(torch.stack(phases, 2).flatten(1, 2), 1 + upsample), **terms)


def check_every_tile(backend, monkeypatch, channels, filters, extents, batch=1, dtype=F16, **options):
    arguments = make_int8(channels, filters, extents, batch=batch, dtype=dtype, **options)
    arguments["x"] = random_image(batch, channels, *extents, dtype)
    results = []
    # The last is Hopper's, where there is one.
    for tile in range(_launchers.INT8_TILES + (backend.name == "gpu")):
        monkeypatch.setattr(_int8, "forced_tile", tile)
        results.append(backend.run(ck.int8_conv2d, **arguments))
    torch.testing.assert_close(results[0].double(), exact(**arguments), rtol=ROUNDING[dtype], atol=2e-6)
    assert all(same_bits(result, results[0]) for result in results)
    assert results[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((64, 131, (17, 19)), {"terms": ("bias", "residual")}),
        ((128, 32, (3, 2)), {"batch": 3, "dtype": BF16, "upsample": True, "terms": ALL}),
    ],
    ids=["ragged", "upsample"],
)
def test_every_tile_gives_the_exact_sums(sizes, options, backend, monkeypatch):
    check_every_tile(backend, monkeypatch, *sizes, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((128, 128, (200, 208)), {"batch": 2, "terms": ("bias", "residual")}),
        ((320, 160, (45, 37)), {"dtype": BF16, "batch": 2, "terms": ALL}),
        ((256, 256, (160, 170)), {"upsample": True, "terms": ("bias",)}),
        ((64, 32, (7, 5)), {"batch": 300, "upsample": True, "terms": ("item_bias",)}),
    ],
)
def test_every_tile_on_larger_images(sizes, options, gpu, monkeypatch):
    check_every_tile(gpu, monkeypatch, *sizes, **options)


def test_full_scale_codes_in_the_widest_layer(backend):
    x = random_image(1, 4096, 1, 1, FP32)
    x.codes.fill_(-128), x.scales.fill_(1)
    weight = torch.full((1, 1, 3, 3, 4096), -128, dtype=torch.int8)
    assert backend.run(ck.int8_conv2d, x, weight, torch.ones(1, 1)).item() == 9 * 4096 * 128**2


@pytest.mark.parametrize("upsample", [False, True])
def test_norm_and_convolution_together_are_near_the_float_ones(upsample, backend):
    norm, layer = (
        make_norm((1, 64, 5, 18), vectors=(64, 64)),
        make(64, 8, (5, 18), padding=1, upsample=upsample),
    )

    def both(norm, weight):
        weights = ck.quantize_int8_conv_weight(weight, upsample)
        return ck.int8_conv2d(ck.group_norm_silu_int8(**norm), *weights, upsample=upsample)

    expected = formula(**layer | {"x": norm_formula(**norm)})
    assert nrmse(backend.run(both, norm, layer["weight"]), expected) < 0.016


@pytest.mark.parametrize("parts", [1, 2, 5, 16])
def test_blocks_that_share_a_patch_give_the_same_codes(parts, kernel_backend):
    arguments = make_norm((2, 192, 6, 17), vectors=(192, 192))
    with kernel_backend.running() as calls:
        expected = ck.group_norm_silu_int8(**kernel_backend.place(arguments))
    op, args, choice = calls[0]
    outputs = op.outputs(*args)
    _int8.quantize_image(choice.gpu, outputs, *args, parts=parts)
    assert all(map(same_bits, outputs, expected))


@pytest.mark.parametrize("channels", [64, 128, 256, 320, 512])
def test_the_norm_on_larger_images(channels, gpu):
    arguments = make_norm((2, channels, 75, 90), vectors=(channels, (2, channels)))
    verify_patches(gpu.run(ck.group_norm_silu_int8, **arguments), norm_formula(**arguments))


def test_a_bright_spot_coarsens_only_the_patches_that_read_it(backend):
    arguments = make_int8(64, 8, (1, 48))
    clean = backend.run(ck.int8_conv2d, **arguments)
    arguments["x"][..., 31] *= 1000
    assert same_bits(backend.run(ck.int8_conv2d, **arguments)[..., :16], clean[..., :16])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_the_patches_that_read_it(poison, backend):
    arguments = make_int8(64, 8, (1, 48))
    clean = backend.run(ck.int8_conv2d, **arguments)
    arguments["x"][0, 3, 0, 31] = poison
    actual = backend.run(ck.int8_conv2d, **arguments)
    assert actual[..., 16:].isnan().all()
    assert same_bits(actual[..., :16], clean[..., :16])


def test_a_non_finite_tap_spoils_its_filter(backend):
    x, weight = image(1, 64, 2, 2), torch.randn(3, 64, 3, 3)
    weight[1, 5, 2, 0] = torch.inf
    result = backend.run(lambda x, w: ck.int8_conv2d(x, *ck.quantize_int8_conv_weight(w)), x, weight)
    assert result.isnan().flatten(2).all(2).tolist() == [[False, True, False]]


@pytest.mark.parametrize(("dtype", "size"), [(F16, 1e-5), (F16, 1e4), (BF16, 1e20)])
def test_the_size_of_x_does_not_matter(dtype, size, backend):
    """Rotated, the large values leave fp16."""
    x, weight = (image(1, 64, 3, 3, dtype=FP32) * size).to(dtype), torch.randn(8, 64, 3, 3) / 24 / size
    result = backend.run(lambda x, w: ck.int8_conv2d(x, *ck.quantize_int8_conv_weight(w)), x, weight)
    assert nrmse(result, formula(x, weight, padding=1)) < 0.015


def test_zeros_give_the_bias_and_a_constant_image_gives_the_norms(backend):
    arguments = make_int8(64, 8, (2, 2), terms=("bias",))
    arguments["x"].zero_()
    result = backend.run(ck.int8_conv2d, **arguments)
    assert torch.equal(result, arguments["bias"].view(1, 8, 1, 1).expand_as(result))
    norm = make_norm((1, 64, 2, 2), vectors=(64, 64))
    norm["x"].fill_(60000)
    verify_patches(backend.run(ck.group_norm_silu_int8, **norm), norm_formula(**norm))


def test_rows_with_a_huge_stride(backend):
    arguments = make_int8(64, 8, (3, 2), terms=("residual",))
    stride = 2**31 + 64
    # Pages that are never touched take no memory.
    buffer = torch.empty(2 * stride + 512, dtype=F16, device=backend.device)
    far = {
        name: buffer.as_strided(arguments[name].shape, (0, 1, stride, 64), start).copy_(arguments[name])
        for name, start in (("x", 0), ("residual", 256))
    }
    assert same_bits(backend.run(ck.int8_conv2d, **arguments | far), backend.run(ck.int8_conv2d, **arguments))


def test_no_batch_items_and_no_filters(backend):
    x, weight = image(1, 64, 2, 2), torch.randn(8, 64, 3, 3)
    for items, filters in [(0, 8), (1, 0)]:
        weights = backend.run(ck.quantize_int8_conv_weight, weight[:filters])
        assert backend.run(ck.int8_conv2d, x[:items], *weights).shape == (items, filters, 2, 2)


def test_the_references_work_in_pieces(monkeypatch):
    norm, layer = make_norm((2, 64, 35, 17)), make_int8(64, 3, (35, 17), batch=2, upsample=True, terms=ALL)
    monkeypatch.setattr("kitchen_core._ops.common.chunks._CHUNK_ELEMENTS", 1)
    layer["x"] = ck.group_norm_silu_int8(**norm)
    verify_patches(layer["x"], norm_formula(**norm))
    torch.testing.assert_close(
        ck.int8_conv2d(**layer).double(), exact(**layer), rtol=ROUNDING[F16], atol=1e-5
    )


def test_norm_and_convolution_compile_as_one_graph_for_any_size():
    weights = ck.quantize_int8_conv_weight(torch.randn(8, 64, 3, 3))

    def block(x):
        return ck.int8_conv2d(ck.group_norm_silu_int8(x), *weights)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (image(1, 64, 20, 35), image(1, 64, 7, 5)):
        assert same_bits(compiled(x), block(x))


LAYER = make_int8(64, 8, (3, 4))
CODES = random_image(1, 64, 3, 4, F16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "x is of type NoneType"),
        ({"x": LAYER["x"][0]}, "x is .* 4-dimensional"),
        ({"x": LAYER["x"][:, :48]}, r"x is of shape \(1, 48, 3, 4\); .* a multiple of 64"),
        ({"x": image(1, 4160, 1, 1)}, "x is .* 64 to 4096 channels"),
        ({"x": LAYER["x"][:, :, :0]}, "x is .* at least one pixel"),
        ({"x": CODES._replace(width=40)}, "x.codes is of shape"),
        ({"x": CODES._replace(height=0)}, "x is of height 0"),
        ({"x": CODES._replace(scales=CODES.scales[0])}, "x.scales is of shape"),
        ({"x": CODES._replace(dtype=torch.int8)}, "x.dtype is torch.int8"),
        ({"weight": torch.ones(8, 64, 3, 3)}, "weight is of dtype torch.float32"),
        ({"upsample": True}, r"weight is of shape .* \(4, 8, 2, 2, 64\), .* upsample=True"),
        ({"weight_scale": torch.ones(1)}, "weight_scale is of shape"),
        ({"bias": torch.ones(1)}, "bias is of shape"),
        ({"item_bias": torch.ones(2, 8)}, r"item_bias is of shape .* \(1, 8\)"),
        ({"residual": LAYER["x"]}, r"residual is of shape .* \(1, 8, 3, 4\)"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^int8_conv2d: {message}"):
        ck.int8_conv2d(**LAYER | changes)


def test_the_quantizers_refusals():
    for shape, message in [((8, 64, 1, 1), r"\(K, C, 3, 3\)"), ((8, 32, 3, 3), "a multiple of 64")]:
        with pytest.raises(ck.ArgumentError, match=f"^quantize_int8_conv_weight: weight is .*{message}"):
            ck.quantize_int8_conv_weight(torch.ones(shape))
    for changes in [{"num_groups": 0}, {"num_groups": 5}, {"eps": -1}, {"weight": torch.ones(2, 64)}]:
        with pytest.raises(ck.ArgumentError, match=f"^group_norm_silu_int8: {next(iter(changes))} is"):
            ck.group_norm_silu_int8(LAYER["x"], **changes)


def plan(family, multiprocessors, channels, filters, side, hopper=False):
    shape = codes_shape(1, channels, side, side)
    return _launchers.plan_int8_conv(FAMILIES[family], multiprocessors, hopper, shape, filters)


@pytest.mark.parametrize("family", ["gfx10.3", "gfx11", "gfx12"])
def test_each_tile_is_chosen_for_some_real_layer(family):
    assert [plan(family, 32, *layer)[0] for layer in [(128, 128, 1024), (1280, 1280, 16)]] == [0, 1]


def test_hopper_keeps_the_portable_loop_for_small_images():
    assert plan("nvidia", 132, 512, 512, 128, True)[0] == _launchers.INT8_TILES
    assert plan("nvidia", 132, 1280, 1280, 8, True)[0] < _launchers.INT8_TILES


def test_a_4096_pixel_decode_is_split_for_the_watchdog():
    """On the two WGPs of a Radeon 740M, at its peak of 512 multiply-adds each at 2.5 GHz."""
    _, pixels = plan("gfx11", 2, 256, 128, 4096)
    assert 0.02 < pixels * 9 * 256 * 128 / (2 * 512 * 2.5e9) < 0.25


@pytest.mark.large
@pytest.mark.parametrize("tile", [-1, 0], ids=["chosen", "portable"])
def test_4096_pixels_past_2_to_the_32_bytes(tile, gpu, monkeypatch):
    monkeypatch.setattr(_int8, "forced_tile", tile)
    x = torch.randn(1, 4096, 4096, 256, dtype=F16, device="cuda").movedim(3, 1)
    weights = gpu.place(ck.quantize_int8_conv_weight(torch.randn(256, 256, 3, 3) / 48))
    with gpu.running():
        whole = ck.int8_conv2d(x, *weights, residual=x)
        corner = ck.int8_conv2d(x[..., -32:, -32:], *weights, residual=x[..., -32:, -32:])
    assert same_bits(whole[..., -16:, -16:], corner[..., 16:, 16:])
