"""Dense INT8 attention."""

import torch

from cases import Case
from cases import attn_oracle as oracle
from kitchen_core import int8_attention, int8_attention_from_prequantized, prequantize_int8_attention
from measures import nrmse

# Rounding Q, K, V and the weights to 8 bits costs about 0.015.
TOLERANCE = 0.02


def in_two_steps(q, k, v, return_lse=False, **options):
    return int8_attention_from_prequantized(
        prequantize_int8_attention(q, k, v, **options), return_lse=return_lse
    )


def _verify(result, q, **arguments):
    out, lse = result if arguments.pop("return_lse", False) else (result, None)
    want, want_lse = oracle.dense(q, **arguments, return_lse=True)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert nrmse(out, want) < TOLERANCE
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=0.06)


def _case(
    label,
    shape,
    keys,
    key_heads=None,
    dtype=torch.bfloat16,
    function=int8_attention,
    contract=False,
    mask=None,
    **options,
):
    def arguments():
        batch, heads, _, channels = shape
        k, v = torch.randn(2, batch, key_heads or heads, keys, channels).to(dtype)
        masks = {"attn_mask": mask()} if mask else {}
        return {"q": torch.randn(shape).to(dtype), "k": k, "v": v, **masks, **options}

    return Case(function, label, arguments, _verify, contract)


def _causal(rows, keys):
    """The first row sees no key at all."""
    return torch.ones(rows, keys, dtype=torch.bool).tril(-1)


CASES = [
    _case("D128", (2, 2, 130, 128), 257, return_lse=True),
    _case("D64-fp16", (1, 2, 63, 64), 200, dtype=torch.float16, scale=-0.11),
    _case("D256-fp32", (1, 1, 65, 256), 130, dtype=torch.float32, return_lse=True),
    *(_case(f"D{channels}", (1, 2, 40, channels), 77) for channels in (1, 21, 72, 160)),
    _case("one-query", (1, 3, 1, 64), 65),
    _case("one-key", (1, 1, 65, 64), 1, return_lse=True),
    _case("zero-scale", (1, 1, 20, 64), 100, scale=0),
    _case("grouped", (2, 6, 20, 64), 90, key_heads=2, return_lse=True),
    _case(
        "key-padding",
        (2, 2, 30, 64),
        200,
        mask=lambda: torch.arange(200) < torch.tensor([70, 199]).view(2, 1, 1, 1),
    ),
    _case("key-bias", (1, 2, 30, 64), 100, mask=lambda: torch.randn(100), return_lse=True),
    _case("causal", (1, 2, 150, 64), 150, mask=lambda: _causal(150, 150), return_lse=True),
    _case("row-mask", (1, 1, 20, 64), 70, mask=lambda: torch.rand(20, 1) < 0.7),
    _case("head-bias", (2, 2, 20, 128), 72, mask=lambda: torch.randn(1, 2, 1, 72).bfloat16()),
    _case(
        "full-bias",
        (2, 2, 33, 64),
        68,
        key_heads=1,
        mask=lambda: torch.randn(2, 2, 33, 68).half(),
        contract=True,
        return_lse=True,
    ),
    _case(
        "masked",
        (1, 2, 33, 40),
        70,
        key_heads=1,
        function=in_two_steps,
        mask=lambda: _causal(33, 70),
        contract=True,
        return_lse=True,
    ),
]
