"""Attention, against PyTorch's dense attention. Operations are those of the dense product, 4HT^2D."""

from torch.nn.functional import scaled_dot_product_attention

from kitchen_core._bench.case import Case, normal
from kitchen_core._block import dense_attention


def _sol_attn(tokens: int, heads: int, head_dim: int = 128) -> Case:
    return Case(
        "attn/sol_attn",
        f"T{tokens}-H{heads}-D{head_dim}",
        lambda: tuple(normal(1, tokens, heads, head_dim) for _ in "qkv"),
        lambda library, q, k, v: library.sol_attn(q, k, v, tau=1.4),
        {"torch": dense_attention},
        show_memory=True,
    )


def _int8_attention(tokens: int, heads: int, head_dim: int = 128) -> Case:
    return Case(
        "attn/int8_attention",
        f"T{tokens}-H{heads}-D{head_dim}",
        lambda: tuple(normal(1, heads, tokens, head_dim) for _ in "qkv"),
        lambda library, q, k, v: library.int8_attention(q, k, v),
        {"torch": scaled_dot_product_attention},
        operations=4 * heads * tokens**2 * head_dim,
    )


CASES = [
    _sol_attn(4096, 24),
    _sol_attn(16384, 16),
    _sol_attn(32768, 16),
    _sol_attn(65536, 8),
    _int8_attention(32768, 16),
]
