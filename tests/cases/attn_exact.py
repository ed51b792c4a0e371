"""Exact attention."""

import math

import torch

from cases import Case
from cases import attn_oracle as oracle
from kitchen_core import attention
from measures import ROUNDING, nrmse


def expected(q, k, v, scale=None, attn_mask=None, is_causal=False):
    """(out, lse) in float64."""
    if is_causal:
        later = torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1)
        attn_mask = later if attn_mask is None else oracle.additive(attn_mask) + later
    return oracle.dense(q, k, v, scale, attn_mask, return_lse=True)


def verify(result, q, return_lse=False, **arguments):
    out, lse = result if return_lse else (result, None)
    want, want_lse = expected(q, **arguments)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    # The weights and the result are each rounded once, by 0.42 of ROUNDING on average.
    assert nrmse(out, want) < 0.75 * ROUNDING[q.dtype]
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), want_lse, rtol=1e-6, atol=1e-5)


def inputs(shape, keys, key_heads=None, dtype=torch.float16):
    batch, heads, _, channels = shape
    k, v = torch.randn(2, batch, key_heads or heads, keys, channels).to(dtype)
    return {"q": torch.randn(shape).to(dtype), "k": k, "v": v}


def _case(label, shape, keys, key_heads=None, dtype=torch.float16, contract=False, mask=None, **options):
    def arguments():
        return inputs(shape, keys, key_heads, dtype) | ({"attn_mask": mask()} if mask else {}) | options

    return Case(attention, label, arguments, verify, contract)


CASES = [
    *(
        _case(f"D{channels}-{name}", (1, 1, rows, channels), keys, dtype=dtype, return_lse=True)
        for channels, rows, keys in [(64, 130, 140), (128, 130, 100), (256, 65, 50), (512, 65, 50)]
        for name, dtype in [("fp16", torch.float16), ("bf16", torch.bfloat16)]
    ),
    *(_case(f"D{channels}", (1, 2, 20, channels), 77) for channels in (1, 21, 40, 80, 160)),
    *(_case(f"D{channels}", (1, 1, 20, channels), 33) for channels in (136, 264, 384, 504)),
    _case("one-query", (1, 3, 1, 64), 65),
    _case("one-key", (1, 1, 65, 64), 1, return_lse=True),
    _case("negative-scale", (1, 1, 20, 64), 140, scale=-0.11),
    _case("zero-scale", (1, 1, 20, 64), 140, scale=0),
    _case("sharp", (1, 1, 40, 64), 300, scale=1.5),
    _case("grouped", (2, 6, 20, 32), 40, key_heads=2, return_lse=True),
    _case("causal", (1, 2, 150, 64), 150, is_causal=True, return_lse=True),
    _case("causal-more-keys", (1, 1, 70, 128), 100, is_causal=True),
    _case("causal-more-queries", (1, 1, 70, 512), 37, is_causal=True),
    _case(
        "key-padding",
        (2, 2, 30, 64),
        200,
        mask=lambda: torch.arange(200) < torch.tensor([70, 199]).view(2, 1, 1, 1),
    ),
    _case("key-bias", (2, 1, 30, 512), 35, mask=lambda: torch.randn(35), return_lse=True),
    _case("row-mask", (1, 1, 20, 64), 70, mask=lambda: torch.rand(20, 1) < 0.7, return_lse=True),
    _case("head-bias", (2, 2, 20, 128), 72, mask=lambda: torch.randn(1, 2, 1, 72).bfloat16()),
    _case("full-mask", (1, 1, 70, 256), 45, mask=lambda: torch.rand(70, 45) < 0.5),
    _case(
        "full-bias-causal",
        (2, 2, 33, 40),
        36,
        key_heads=1,
        mask=lambda: torch.randn(2, 2, 33, 36).half(),
        contract=True,
        is_causal=True,
        return_lse=True,
    ),
]
