"""The 2D convolutions and norm, 16-bit and INT8, against float64."""

import math

import torch
from torch.nn import functional

import kitchen_core as ck
from cases import Case
from cases.quant_formulas import rotated
from measures import ROUNDING, nrmse

F16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def image(*shape, dtype=F16):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def with_terms(sums, bias=None, residual=None, item_bias=None):
    for term in (bias, item_bias):
        sums = sums if term is None else sums + term.double()[..., None, None]
    return sums if residual is None else sums + residual.double()


def formula(x, weight, stride=1, padding=0, upsample=False, out=None, **terms):
    items = [padding] * 2 if isinstance(padding, int) else padding
    amounts = [n for item in reversed(items) for n in ((item, item) if isinstance(item, int) else item)]
    x = functional.interpolate(x.double(), scale_factor=2) if upsample else x.double()
    return with_terms(functional.conv2d(functional.pad(x, amounts), weight.double(), None, stride), **terms)


def verify(result, x, weight, **rest):
    """Within one rounding. The absolute term covers the fp32 sums, which are about 1 in size."""
    assert result.dtype == x.dtype
    torch.testing.assert_close(result.double(), formula(x, weight, **rest), rtol=ROUNDING[x.dtype], atol=2e-5)


def make(channels, filters, extents, taps=(3, 3), *, batch=1, dtype=F16, terms=(), **options):
    """The taps are whole numbers of a power of two, so that an upsampling's sums of them are exact."""
    unit = 2.0 ** -round(math.log2(16 * math.sqrt(channels * math.prod(taps))))
    weight = (torch.randint(-31, 32, (filters, channels, *taps)) * unit).to(dtype)
    made = {"x": image(batch, channels, *extents, dtype=dtype), "weight": weight, **options}
    shape = formula(**made).shape
    extras = {
        "bias": torch.randn(filters).to(dtype),
        "item_bias": torch.randn(batch, filters).to(dtype),
        "residual": image(*shape, dtype=dtype),
        "out": image(*shape, dtype=dtype),
    }
    return made | {name: extras[name] for name in terms}


def conv_case(label, *sizes, contract=False, **options):
    writes = ("out",) if "out" in options.get("terms", ()) else ()
    return Case(
        ck.fp16_conv2d, label, lambda: make(*sizes, **options), verify, contract=contract, writes=writes
    )


def norm_formula(x, weight=None, bias=None, num_groups=32, eps=1e-6, silu=True):
    y = functional.group_norm(x.double(), num_groups, eps=eps)
    y = with_terms(y if weight is None else y * weight.double()[..., None, None], bias)
    return y * y.sigmoid() if silu else y


def make_norm(shape, dtype=F16, vectors=(), **options):
    """`vectors` holds the shapes of the weight and the bias."""
    made = {name: torch.randn(size) for name, size in zip(("weight", "bias"), vectors, strict=False) if size}
    return {"x": image(*shape, dtype=dtype) * 2 + 1, **made, **options}


def norm_case(label, *sizes, contract=False, **options):
    def verify_norm(result, x, **given):
        assert result.dtype == x.dtype
        torch.testing.assert_close(
            result.double(), norm_formula(x, **given), rtol=ROUNDING[x.dtype], atol=1e-5
        )

    return Case(
        ck.group_norm_silu2d, label, lambda: make_norm(*sizes, **options), verify_norm, contract=contract
    )


def assert_quantized(codes, scales, values):
    """`values` are float64, in the shape of the codes. Each of the `scales` covers their last three axes."""
    torch.testing.assert_close(scales.double(), values.abs().amax((-3, -2, -1)) / 127, rtol=1e-5, atol=1e-30)
    assert (codes - values / scales.double()[..., None, None, None]).abs().max() < 0.501


def verify_patches(result, values):
    """That an Int8Image holds these float64 values, rotated."""
    _, down, across, rows, columns, _ = result.codes.shape
    height, width = values.shape[2:]
    assert (down, across) == (math.ceil(height / 16), math.ceil(width / 16))
    assert (result.height, result.width) == (height, width)
    padded = functional.pad(rotated(values.movedim(1, 3), 64), (0, 0, 1, 16 * across, 1, 16 * down))
    for i in range(down):
        for j in range(across):
            patch = padded[:, i * (rows - 2) :, j * (columns - 2) :][:, :rows, :columns]
            assert_quantized(result.codes[:, i, j], result.scales[:, i, j], patch)


def int8_norm_case(label, *sizes, **options):
    def verify_norm(result, x, **given):
        assert result.dtype == x.dtype
        verify_patches(result, norm_formula(x, **given))

    return Case(ck.group_norm_silu_int8, label, lambda: make_norm(*sizes, **options), verify_norm)


def rotated_filters(weight, upsample):
    """(phases, K, R, S, C). A phase's filter is how it responds to the 2 x 2 pixels that it reads."""
    axes = torch.tensor(
        [[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]] if upsample else [torch.eye(3).tolist()]
    )
    filters = torch.einsum("pir,qjs,kcrs->pqkijc", axes.double(), axes.double(), weight.double())
    return rotated(filters.flatten(0, 1), 64)


def weight_case(label, filters, channels, dtype=F16, upsample=False, contract=False):
    def arguments():
        return {"weight": torch.randn(filters, channels, 3, 3).to(dtype), "upsample": upsample}

    def verify_weight(result, weight, upsample):
        assert_quantized(*result, rotated_filters(weight, upsample))

    return Case(ck.quantize_int8_conv_weight, label, arguments, verify_weight, contract=contract)


def make_int8(channels, filters, extents, upsample=False, **options):
    made = make(channels, filters, extents, padding=1, upsample=upsample, **options)
    del made["padding"]
    values = rotated_filters(made["weight"], upsample)
    scale = values.abs().amax((2, 3, 4)) / 127
    codes = (values / scale[..., None, None, None]).round().to(torch.int8)
    return made | {"weight": codes, "weight_scale": scale.float()}


def int8_formula(x, weight, weight_scale, upsample=False, **terms):
    """With the weight as its codes state it. x is in floats, so its own rounding shows as error."""
    filters = rotated(weight.double() * weight_scale.double()[..., None, None, None], 64).movedim(4, 2)
    sums = [functional.conv2d(x.double(), phase, padding=1) for phase in filters]
    if upsample:
        height, width = x.shape[2:]
        crops = [sums[2 * p + q][:, :, p : p + height, q : q + width] for p in (0, 1) for q in (0, 1)]
        sums = [functional.pixel_shuffle(torch.stack(crops, 2).flatten(1, 2), 2)]
    return with_terms(sums[0], **terms)


def verify_int8(result, x, **rest):
    """Gaussian values of up to 4.8 deviations leave an error of 4.8 / 127 / sqrt(12)."""
    assert result.dtype == x.dtype
    assert nrmse(result, int8_formula(x, **rest)) < 0.011


def int8_case(label, *sizes, contract=False, **options):
    return Case(ck.int8_conv2d, label, lambda: make_int8(*sizes, **options), verify_int8, contract=contract)


ALL = ("bias", "item_bias", "residual")

CASES = [
    conv_case("timestep", 16, 24, (4, 5), batch=2, padding=1, terms=("bias", "item_bias"), contract=True),
    conv_case("upsample", 16, 8, (2, 3), padding=1, upsample=True, terms=("bias", "out"), contract=True),
    conv_case("upsample-ragged", 5, 3, (3, 1), batch=2, dtype=BF16, padding=1, upsample=True, terms=ALL),
    conv_case("downsample", 32, 32, (8, 7), stride=2, padding=((0, 1), (0, 1)), terms=("item_bias",)),
    conv_case("1x1", 64, 16, (3, 5), (1, 1), batch=3, dtype=BF16, terms=ALL),
    conv_case("1x3", 4, 40, (3, 9), (1, 3), stride=(1, 2), padding=(0, (2, 0))),
    norm_case("affine", (2, 64, 3, 5), vectors=(64, 64), contract=True),
    norm_case("by-item", (3, 96, 2, 7), BF16, vectors=((3, 96), (3, 96)), silu=False),
    norm_case("plain", (1, 6, 9, 4), FP32, num_groups=2),
    norm_case("bias-alone", (2, 10, 3, 3), vectors=(None, (2, 10)), num_groups=5),
    int8_norm_case("ragged", (2, 64, 17, 19), vectors=(64, (2, 64))),
    int8_norm_case("320", (1, 320, 5, 3), BF16, vectors=(320,), silu=False),
    int8_norm_case("2560", (1, 2560, 1, 2), FP32),
    int8_norm_case("4096", (1, 4096, 2, 1), vectors=(4096, 4096)),
    weight_case("64", 3, 64, contract=True),
    weight_case("640", 2, 640, BF16),
    weight_case("upsample", 3, 192, FP32, upsample=True),
    int8_case("fused", 64, 16, (3, 4), terms=("bias", "residual"), contract=True),
    int8_case("ragged", 128, 35, (17, 3), batch=2, dtype=BF16, terms=ALL),
    int8_case("upsample", 64, 32, (2, 19), batch=2, upsample=True, terms=("bias", "item_bias")),
    int8_case("one-pixel", 192, 160, (1, 1), dtype=FP32),
]
