"""GroupNorm and channel RMS norm, against float64."""

import torch
from torch.nn import functional

import kitchen_core as ck
from cases import Case
from cases.vae_conv import volume
from measures import ROUNDING


def stats_formula(x, num_groups=32, eps=1e-6, across_frames=False):
    spans = x.double() if across_frames else x.double().transpose(1, 2).flatten(0, 1)
    groups = spans.reshape(len(spans), num_groups, -1)
    return torch.stack([groups.mean(2), (groups.var(2, correction=0) + eps).rsqrt()], 2)


def _finish(
    y,
    weight,
    bias,
    pad=(0,) * 5,
    silu=True,
    zero_pad=False,
    out=None,
    replicate_pad=False,
    replicate_frames=False,
):
    y = y if weight is None else y * weight.double()[..., None, None, None]
    y = y if bias is None else y + bias.double()[..., None, None, None]
    y = y * y.sigmoid() if silu else y
    y = functional.pad(
        y, (*pad[:4], 0, 0), "constant" if zero_pad else "replicate" if replicate_pad else "reflect"
    )
    return functional.pad(y, (0, 0, 0, 0, *pad[4:], 0)[:6], "replicate" if replicate_frames else "constant")


def group_formula(x, weight=None, bias=None, num_groups=32, eps=1e-6, across_frames=False, **rest):
    y = x.double()
    if weight is not None:
        spans = [y] if across_frames else y.split(1, 2)
        y = torch.cat([functional.group_norm(span, num_groups, eps=eps) for span in spans], 2)
    return _finish(y, weight, bias, **rest)


def rms_formula(x, weight=None, bias=None, eps=1e-6, **rest):
    y = x.double()
    return _finish(y / (y.square().mean(1, keepdim=True) + eps).sqrt(), weight, bias, **rest)


FORMULAS = {ck.group_norm_silu_pad3d: group_formula, ck.rms_norm_silu_pad3d: rms_formula}


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=ROUNDING[dtype], atol=1e-5)


def case(
    function,
    label,
    shape,
    *,
    dtype=torch.float16,
    affine=2,
    by_item=False,
    out=False,
    contract=False,
    **options,
):
    """`affine` is how many of weight and bias are given. The bias is fp32."""

    def arguments():
        made = {"x": volume(*shape, dtype=dtype) * 2 + 1, **options}
        size = shape[:2] if by_item else shape[1]
        vectors = {"weight": torch.randn(size).to(dtype), "bias": torch.randn(size)}
        made |= dict(list(vectors.items())[:affine])
        return made | ({"out": volume(*FORMULAS[function](**made).shape, dtype=dtype)} if out else {})

    def verify(result, **given):
        assert_rounded_once(result, FORMULAS[function](**given), dtype)

    return Case(function, label, arguments, verify, contract=contract, writes=("out",) if out else ())


def stats_case(label, shape, num_groups, dtype=torch.float16, contract=False, **options):
    def verify(result, **given):
        assert result.dtype == torch.float32
        torch.testing.assert_close(result.double(), stats_formula(**given), rtol=2e-6, atol=1e-6)

    def arguments():
        return {"x": volume(*shape, dtype=dtype) + 3, "num_groups": num_groups, **options}

    return Case(ck.group_norm_stats3d, label, arguments, verify, contract=contract)


GROUP, RMS = FORMULAS
H3 = (1, 1, 1, 1, 2)
REPLICATED = {"replicate_pad": True, "replicate_frames": True}
BF16, FP32 = torch.bfloat16, torch.float32

CASES = [
    stats_case("32", (2, 32, 2, 3, 5), 4, contract=True),
    stats_case("several-blocks", (1, 128, 1, 23, 29), 32, BF16),
    stats_case("6", (1, 6, 2, 1, 700), 2, FP32),
    stats_case("one-pixel", (1, 64, 1, 1, 1), 1),
    stats_case("across-frames", (2, 128, 3, 9, 11), 32, across_frames=True),
    case(GROUP, "mirrored", (1, 32, 2, 3, 5), num_groups=2, pad=(1, 2, 2, 0, 1), contract=True),
    case(GROUP, "out", (1, 6, 1, 3, 4), num_groups=2, pad=H3, dtype=BF16, out=True, contract=True),
    case(GROUP, "128", (2, 128, 1, 7, 9), pad=H3),
    case(GROUP, "96-zeros", (1, 96, 1, 5, 13), pad=(0, 1, 7, 1, 0), zero_pad=True, dtype=BF16),
    case(GROUP, "160-fp32", (1, 160, 1, 2, 7), dtype=FP32, affine=1, silu=False, eps=0.5),
    case(GROUP, "2080", (1, 2080, 1, 2, 3), num_groups=5),
    case(GROUP, "258", (1, 258, 1, 2, 3), num_groups=3),
    case(GROUP, "silu-alone", (1, 3, 2, 4, 4), affine=0, pad=(3, 3, 3, 3, 0)),
    case(GROUP, "hunyuan", (2, 64, 3, 2, 5), pad=H3, across_frames=True, dtype=BF16, **REPLICATED),
    case(
        GROUP, "replicate-alone", (1, 3, 1, 1, 2), affine=0, silu=False, pad=(3, 2, 1, 4, 2, 3), **REPLICATED
    ),
    case(GROUP, "frames-at-the-back", (2, 32, 2, 2, 3), by_item=True, pad=(1, 0, 0, 1, 1, 2)),
    case(RMS, "ltx", (2, 128, 2, 3, 2), by_item=True, pad=(1,) * 6, zero_pad=True, replicate_frames=True),
    case(RMS, "96", (1, 96, 2, 3, 5), pad=H3, zero_pad=True, dtype=BF16, contract=True),
    case(RMS, "out", (1, 16, 1, 3, 4), pad=H3, affine=1, out=True, contract=True),
    case(RMS, "160", (2, 160, 1, 9, 14), affine=0, eps=0.5),
    case(RMS, "384-fp32", (1, 384, 1, 5, 13), dtype=FP32, silu=False),
    case(RMS, "2048", (1, 2048, 1, 1, 5)),
    case(RMS, "3", (1, 3, 1, 7, 9), pad=H3),
    case(RMS, "250", (1, 250, 1, 1, 2), dtype=BF16),
]
