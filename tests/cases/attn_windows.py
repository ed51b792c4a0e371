"""Attention in windows, decode attention and VSA2: against brute-force masks and comfy-kitchen."""

import itertools
import math

import torch

import kitchen_core as ck
from cases import Case
from low_bit import theirs
from measures import ROUNDING, nrmse

f16, bf16 = torch.float16, torch.bfloat16


def masked_attention(q, k, v, mask, scale=None):
    """(B, L, H, D) in float64. A row with no key gives zeros."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)).masked_fill(~mask, -math.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2), scores.logsumexp(-1)


def window(i, n, length, rule):
    start = i - n + 1 if rule == "causal" else i - n // 2
    if rule == "sliding":
        start = min(max(start, 0), max(length - n, 0))
    return slice(max(start, 0), start + n)


def window_mask(planes, grid, rules, span, sizes):
    mask = torch.zeros(planes, *grid[1:], *grid, dtype=torch.bool)
    for t, h, w in itertools.product(*map(range, mask.shape[:3])):
        for p in range(grid[0])[window(t + grid[0] - planes, span, grid[0], rules[0])]:
            height, width = sizes[p % len(sizes)]
            mask[t, h, w, p, window(h, height, grid[1], rules[1]), window(w, width, grid[2], rules[2])] = True
    return mask.flatten(3).flatten(0, 2)


def assert_attends(function, result, mask, q, k, v, **rest):
    assert (result.dtype, result.shape) == (q.dtype, q.shape)
    expected = masked_attention(*(x.flatten(1, -3) for x in (q, k, v)), mask, rest.get("scale"))[0].view(
        q.shape
    )
    # Row by row, so that one wrong key at one border shows.
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2 * ROUNDING[q.dtype]
    assert nrmse(theirs(function.__name__, q.float(), k.float(), v.float(), **rest), expected) < 1e-5


def neighbourhood(shape, size, causal=None, dtype=f16, scale=None, **options):
    function, grid = (ck.na3d, shape[1:4]) if len(shape) == 6 else (ck.na2d, (1, *shape[1:3]))

    def arguments():
        return dict(
            zip("qkv", torch.randn(3, *shape).to(dtype), strict=True),
            kernel_size=size,
            is_causal=causal,
            scale=scale,
        )

    def verify(result, **given):
        sizes, flags = ([1] * (3 - len(x)) + x if isinstance(x, list) else [x] * 3 for x in (size, causal))
        rules = ["causal" if flag else "sliding" for flag in flags]
        assert_attends(function, result, window_mask(grid[0], grid, rules, sizes[0], [sizes[1:]]), **given)

    return Case(function, f"{shape}-{size}-{causal}-{scale}", arguments, verify, **options)


def windows(planes, shape, heads, sizes, span, clamp, dtype=f16, **options):
    def arguments():
        q, (k, v) = torch.randn(shape[0], planes, *shape[2:4], heads, shape[5]), torch.randn(2, *shape)
        return {
            "q": q.to(dtype),
            "k": k.to(dtype),
            "v": v.to(dtype),
            "windows": sizes,
            "temporal_window": span,
            "clamp": clamp,
        }

    def verify(result, **given):
        rules, pairs = (
            ["causal", *["sliding" if clamp else "cut"] * 2],
            sizes if isinstance(sizes[0], list) else [sizes],
        )
        assert_attends(
            ck.window_attention, result, window_mask(planes, shape[1:4], rules, span or 99, pairs), **given
        )

    return Case(ck.window_attention, f"{planes}-{shape}-{sizes}-{span}-{clamp}", arguments, verify, **options)


def cache(lengths, key_heads, capacity, channels, dtype):
    """Its unused slots hold NaNs."""
    k, v = torch.randn(2, len(lengths), capacity, key_heads, channels).to(dtype)
    unused = (torch.arange(capacity) >= torch.tensor(lengths)[:, None])[..., None, None]
    return (
        k.masked_fill(unused, math.nan),
        v.masked_fill(unused, math.nan),
        torch.tensor(lengths, dtype=torch.int32),
    )


def decode(lengths, heads, key_heads, steps, capacity, channels, causal, dtype=bf16, **options):
    def arguments():
        k, v, kv_lengths = cache(lengths, key_heads, capacity, channels, dtype)
        tensors = {
            "k": k.transpose(1, 2).contiguous(),
            "v": v.transpose(1, 2).contiguous(),
            "kv_lengths": kv_lengths,
        }
        return {
            "q": torch.randn(len(lengths), heads, steps, channels).to(dtype),
            **tensors,
            "return_lse": True,
            "causal": causal,
        }

    def verify(result, q, k, v, kv_lengths, **rest):
        k, v = k.nan_to_num(), v.nan_to_num()
        seen = kv_lengths.clamp(0, capacity).view(-1, 1, 1, 1) - causal * torch.arange(steps).flip(0)[:, None]
        out, lse = masked_attention(*(x.transpose(1, 2) for x in (q, k, v)), torch.arange(capacity) < seen)
        assert result[0].dtype == dtype
        assert nrmse(result[0], out.flatten(2)) < ROUNDING[dtype]
        torch.testing.assert_close(result[1].double(), lse, rtol=0, atol=1e-5)
        assert (
            nrmse(
                theirs("flash_attention_decode_gqa", q.float(), k.float(), v.float(), kv_lengths, **rest)[0],
                out.flatten(2),
            )
            < 1e-5
        )

    return Case(
        ck.flash_attention_decode_gqa,
        f"{lengths}-{heads}x{steps}x{channels}-{causal}",
        arguments,
        verify,
        **options,
    )


def decode_one(lengths, heads, key_heads, capacity, channels, **options):
    def arguments():
        k, v, kv_lengths = cache(lengths, key_heads, capacity, channels, bf16)
        return {
            "q": torch.randn(len(lengths), 1, heads, channels).bfloat16(),
            "k": k,
            "v": v,
            "kv_lengths": kv_lengths,
        }

    def verify(result, q, k, v, kv_lengths):
        mask = torch.arange(capacity) < kv_lengths.view(-1, 1, 1, 1)
        assert (result.dtype, result.shape) == (bf16, q.shape)
        assert nrmse(result, masked_attention(q, k.nan_to_num(), v.nan_to_num(), mask)[0]) < ROUNDING[bf16]

    return Case(ck.flash_attention_decode, f"{lengths}-{heads}x{channels}", arguments, verify, **options)


def vsa2(thw, text_len, topk, gated=None, shuffled=False, heads=1, **options):
    tokens = text_len + math.prod(thw)

    def arguments():
        q, k, v = torch.randn(3, 1, tokens, heads, 128).bfloat16()
        # A key that the kernel sets apart.
        v[:, -1] *= 40
        gate = None if gated is None else torch.randn(1, gated, heads, 128).bfloat16()
        order = torch.randperm(tokens).int() if shuffled else None
        return {
            "q": q,
            "k": k,
            "v": v,
            "gate": gate,
            "thw": list(thw),
            "text_len": text_len,
            "topk": topk,
            "token_order": order,
        }

    def verify(result, q, k, v, gate, **rest):
        expected = theirs(
            "vsa2_attn", q.float(), k.float(), v.float(), None if gate is None else gate.float(), **rest
        )
        assert (result.dtype, result.shape) == (bf16, q.shape)
        assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.05

    return Case(ck.vsa2_attn, f"{thw}-{text_len}-{topk}", arguments, verify, **options)


CASES = [
    neighbourhood((1, 3, 4, 5, 2, 16), 3, contract=True),
    neighbourhood((1, 7, 9, 13, 1, 64), [3, 5, 7], dtype=bf16),
    neighbourhood((2, 5, 6, 9, 1, 128), [4, 2, 6], [True, False, True]),
    neighbourhood((1, 2, 3, 19, 1, 72), [11, 11, 11], dtype=bf16),
    neighbourhood((1, 6, 5, 3, 1, 20), [1, 3, 1], True),
    neighbourhood((1, 3, 5, 6, 1, 32), 3, scale=-0.2),
    neighbourhood((1, 3, 5, 6, 1, 32), 2, scale=0.0),
    neighbourhood((1, 1, 1, 1, 1, 8), 5),
    neighbourhood((1, 11, 21, 2, 48), [7, 4], [False, True]),
    neighbourhood((2, 3, 4, 1, 8), [3, 3], contract=True),
    windows(3, (1, 6, 7, 10, 1, 64), 1, [4, 6], 4, True),
    windows(1, (1, 3, 9, 18, 1, 64), 2, [[8, 8], [3, 5], [6, 2]], None, False, bf16),
    windows(2, (2, 3, 3, 5, 2, 16), 4, [[2, 3], [3, 1], [9, 99]], 2, True, contract=True),
    windows(5, (1, 5, 5, 6, 1, 128), 1, [3, 3], None, False),
    decode([70, 3], 4, 2, 1, 80, 128, True, contract=True),
    decode([300, 0, 2, 999, -4], 3, 1, 3, 300, 256, True),
    decode([129], 2, 2, 5, 500, 40, False, f16),
    decode([0], 2, 1, 1, 0, 64, True),
    decode_one([65, 200], 4, 2, 200, 64, contract=True),
    vsa2((2, 5, 9), 7, 2, gated=97, contract=True),
    vsa2((5, 6, 11), 130, 3, gated=300, shuffled=True, heads=2),
    vsa2((4, 8, 16), 0, 1),
]
