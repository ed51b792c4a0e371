"""RoPE's 16 entry points, against the formula in float64."""

import torch

import kitchen_core as ck
from cases import Case
from measures import ROUNDING

NAMES = [
    base + pairing + count + place
    for base in ("apply_rope", "rms_rope")
    for pairing in ("", "_split_half")
    for count in ("", "1")
    for place in ("", "_")
]


def formula(x, freqs_cis, scale=None, epsilon=1e-6, split_half=False):
    x = x.double()
    if scale is not None:
        x = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * scale.double()
    pairs = torch.arange(freqs_cis.shape[-3])
    channels = torch.stack([pairs, pairs + len(pairs)] if split_half else [2 * pairs, 2 * pairs + 1], -1)
    result = x.clone()
    result[..., channels] = (freqs_cis.double() @ x[..., channels, None]).squeeze(-1)
    return result


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=ROUNDING[dtype], atol=1e-5)


def operand_names(name):
    return ("x",) if "1" in name else ("xq", "xk") if name.startswith("apply") else ("q", "k")


def case(
    name,
    label,
    shape,
    freqs_axes,
    *,
    k_shape=None,
    dtype=torch.bfloat16,
    freqs_dtype=torch.float32,
    k_dtype=None,
    rot_dim=0,
    contract=False,
):
    operands = operand_names(name)
    scales = () if name.startswith("apply") else ("scale",) if "1" in name else ("q_scale", "k_scale")
    dtypes = (dtype, k_dtype or dtype)

    def arguments():
        made = {
            n: torch.randn(s).to(d)
            for n, s, d in zip(operands, (shape, k_shape or shape), dtypes, strict=False)
        }
        made["freqs_cis"] = torch.randn(*freqs_axes, (rot_dim or shape[-1]) // 2, 2, 2).to(freqs_dtype)
        made |= {n: torch.randn(shape[-1]).to(d) for n, d in zip(scales, (dtype, freqs_dtype), strict=False)}
        return made | ({"rot_dim": rot_dim} if rot_dim else {})

    def verify(result, freqs_cis, **given):
        for i, actual in enumerate([result] if "1" in name else result):
            x, scale = given[operands[i]], given[scales[i]] if scales else None
            freqs = freqs_cis[:, :, : x.shape[2]] if x.ndim == 4 and freqs_cis.ndim == 6 else freqs_cis
            assert_rounded_once(actual, formula(x, freqs, scale, split_half="split" in name), dtypes[i])

    writes = operands if name.endswith("_") else ()
    return Case(getattr(ck, name), label, arguments, verify, contract=contract, writes=writes)


CONTRACTS = ("rms_rope_split_half", "rms_rope_", "apply_rope1")

CASES = [
    *(case(n, "64", (2, 5, 3, 64), (2, 5, 1), k_shape=(2, 5, 2, 64), contract=n in CONTRACTS) for n in NAMES),
    case("rms_rope_split_half_", "96-of-128", (1, 9, 7, 128), (1, 9, 1), rot_dim=96),
    case("rms_rope_split_half", "48-of-64", (1, 9, 2, 64), (1, 9, 1), rot_dim=48, dtype=torch.float16),
    case("rms_rope_split_half", "4-of-7", (1, 9, 2, 7), (1, 9, 1), rot_dim=4),
    case(
        "rms_rope", "heads-first", (2, 3, 65, 96), (1, 1, 65), dtype=torch.float16, freqs_dtype=torch.float16
    ),
    case("rms_rope", "fp32", (1, 3, 1, 256), (1, 1, 1), dtype=torch.float32, freqs_dtype=torch.bfloat16),
    case("rms_rope", "two-dtypes", (1, 3, 4, 16), (1, 1, 4), k_dtype=torch.float16),
    case("rms_rope1", "512", (1, 2, 1, 512), (1, 2, 1)),
    case("rms_rope1_", "1536", (1, 2, 1, 1536), (1, 2, 1)),
    case("rms_rope_", "250", (1, 2, 3, 250), (1, 1, 3), dtype=torch.float32),
    case("apply_rope", "matrices-for-each-head", (2, 3, 63, 32), (2, 3, 63)),
    case("apply_rope", "cut", (1, 2, 5, 32), (1, 1, 9), k_shape=(1, 2, 7, 32)),
    case("apply_rope", "72", (1, 2, 5, 72), (5,), freqs_dtype=torch.bfloat16),
    case("apply_rope1", "2", (1, 2, 5, 2), (5,)),
    case("apply_rope_split_half", "3-D-and-wide", (2, 3, 1056), (1, 3)),
    case("apply_rope1_", "5-D", (2, 3, 2, 4, 16), (3, 1, 4)),
    case("apply_rope1", "1-D", (16,), ()),
]
