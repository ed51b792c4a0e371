"""Convolutions, against float64."""

import math

import torch
from torch.nn import functional

import kitchen_core as ck
from cases import Case
from measures import ROUNDING

CAUSAL = ((2, 0), 1, 1)


def volume(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last_3d)


def formula(x, weight, bias=None, residual=None, stride=1, padding=0, out=None):
    items = [padding] * 3 if isinstance(padding, int) else padding
    amounts = [n for item in reversed(items) for n in ((item, item) if isinstance(item, int) else item)]
    bias = None if bias is None else bias.double()
    result = functional.conv3d(functional.pad(x.double(), amounts), weight.double(), bias, stride)
    return result if residual is None else result + residual.double()


def verify(result, x, weight, **rest):
    """Within one rounding. The absolute term covers the fp32 sums, which are about 1 in size."""
    assert result.dtype == x.dtype
    torch.testing.assert_close(result.double(), formula(x, weight, **rest), rtol=ROUNDING[x.dtype], atol=2e-5)


def make(
    channels,
    filters,
    extents,
    taps=(3, 3, 3),
    *,
    batch=1,
    dtype=torch.float16,
    fused=False,
    out=False,
    **options,
):
    weight = volume(filters, channels, *taps, dtype=dtype) / math.sqrt(channels * math.prod(taps))
    made = {"x": volume(batch, channels, *extents, dtype=dtype), "weight": weight, **options}
    shape = formula(**made).shape
    if fused:
        made |= {"bias": torch.randn(filters).to(dtype), "residual": volume(*shape, dtype=dtype)}
    if out:
        made["out"] = volume(*shape, dtype=dtype)
    return made


def case(label, *sizes, contract=False, **options):
    writes = ("out",) if options.get("out") else ()
    return Case(ck.fp16_conv3d, label, lambda: make(*sizes, **options), verify, contract, writes)


CASES = [
    case("causal", 32, 32, (2, 3, 4), padding=CAUSAL, fused=True, contract=True),
    case("out", 16, 8, (1, 5, 5), (1, 3, 3), dtype=torch.bfloat16, fused=True, out=True, contract=True),
    case("3-to-128", 3, 128, (3, 5, 6), fused=True),
    case("96-to-3", 96, 3, (1, 4, 5), padding=CAUSAL, fused=True, dtype=torch.bfloat16),
    case("48-to-160", 48, 160, (4, 3, 3), (3, 1, 1), batch=2),
    case("160-to-48", 160, 48, (1, 7, 9), (1, 1, 1), fused=True),
    case("250-to-1", 250, 1, (1, 5, 13), (1, 1, 1)),
    case("2048-to-8", 2048, 8, (1, 1, 2), (1, 1, 2), padding=(0, 0, 1)),
    case("1-to-1", 1, 1, (1, 1, 1), (1, 1, 1), fused=True),
    case("downsample", 32, 64, (3, 8, 7), stride=(1, 2, 2), padding=(0, (0, 1), (0, 1))),
    case("stride-2", 16, 32, (5, 7, 9), stride=2, padding=1, batch=2, dtype=torch.bfloat16),
    case("stride-5", 16, 32, (1, 7, 12), (1, 2, 2), stride=5),
    case("padding-beyond-the-kernel", 24, 32, (1, 2, 2), (2, 4, 1), padding=((3, 2), 4, (0, 2))),
    case("ten-taps", 8, 8, (3, 2, 2), (10, 1, 10), padding=((9, 0), 0, 5)),
    case("forty-taps", 8, 8, (1, 1, 42), (1, 1, 40)),
]
