"""Attention, against PyTorch's dense attention. Operations are those of the dense product, 4HT^2D."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from kitchen_core._base.bench_case import Case, normal
from kitchen_core._cli.block import dense_attention


def _label(tokens: int, heads: int, head_dim: int, **options: Any) -> str:
    return "-".join(
        [f"T{tokens}-H{heads}-D{head_dim}", *(f"{name}{value}" for name, value in options.items())]
    )


def _sol_attn(tokens: int, heads: int, head_dim: int = 128, **options: Any) -> Case:
    """At tau 1.4, unless the label says otherwise."""
    return Case(
        "attn/sol_attn",
        _label(tokens, heads, head_dim, **options),
        lambda: tuple(normal(1, tokens, heads, head_dim) for _ in "qkv"),
        lambda library, q, k, v: library.sol_attn(q, k, v, **{"tau": 1.4} | options),
        {"torch": dense_attention},
        show_memory=True,
    )


def _sol_attn_chunked(tokens: int, heads: int, **options: Any) -> Case:
    """A later denoising step, which has statistics, in chunks of 4096 rows. RoPE is H3's, on 96 channels."""

    def inputs() -> tuple[Any, ...]:
        angles = 6.3 * torch.rand(tokens, 48)
        freqs = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).view(-1, 48, 2, 2)
        statistics = torch.zeros(heads, 128), torch.full((heads, 128), 5 / 127)
        return normal(tokens, 3 * heads * 128), freqs, torch.ones(128, dtype=torch.bfloat16), *statistics

    return Case(
        "attn/sol_attn_chunked",
        _label(tokens, heads, 128, **options),
        inputs,
        lambda library, qkv, freqs, weight, *statistics: library.sol_attn_chunked(
            lambda: qkv.split(4096), tokens, heads, freqs, (weight, weight), *statistics, tau=1.4, **options
        ),
        show_memory=True,
    )


def _int8_attention(tokens: int, heads: int, head_dim: int = 128) -> Case:
    return Case(
        "attn/int8_attention",
        _label(tokens, heads, head_dim),
        lambda: tuple(normal(1, heads, tokens, head_dim) for _ in "qkv"),
        lambda library, q, k, v: library.int8_attention(q, k, v),
        {"torch": scaled_dot_product_attention},
        operations=4 * heads * tokens**2 * head_dim,
    )


CASES = [
    _sol_attn(1024, 24),
    _sol_attn(4096, 24),
    _sol_attn(16384, 16),
    _sol_attn(32768, 16),
    _sol_attn(32768, 16, tau=1.0),
    _sol_attn(32768, 16, token_aug=256),
    _sol_attn(65536, 8),
    _sol_attn_chunked(32768, 16),
    _sol_attn_chunked(32768, 16, token_aug=256),
    _int8_attention(1024, 24),
    _int8_attention(4096, 24),
    _int8_attention(8192, 24),
    _int8_attention(16384, 16),
    _int8_attention(32768, 16),
    _int8_attention(6144, 32, 64),
    _int8_attention(1797, 32, 64),
]
