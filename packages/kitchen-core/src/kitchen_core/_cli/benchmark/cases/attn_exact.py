"""Exact attention, against PyTorch's. Inputs are views of (B, L, H, D), as a model's projections give."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from kitchen_core._base.bench_case import Case, normal


def _attention(batch: int, heads: int, rows: int, keys: int, head_dim: int, mask: str = "") -> Case:
    """`mask` is "causal", or "padded" to hide the last 100 keys."""

    def inputs() -> tuple[Any, ...]:
        q, k, v = (normal(batch, count, heads, head_dim).transpose(1, 2) for count in (rows, keys, keys))
        return q, k, v, (torch.arange(keys) < keys - 100).view(1, 1, 1, keys) if mask == "padded" else None

    causal = mask == "causal"
    return Case(
        "attn/attention",
        f"B{batch}-H{heads}-{rows}x{keys}-D{head_dim}" + (mask and f"-{mask}"),
        inputs,
        lambda library, q, k, v, live: library.attention(q, k, v, attn_mask=live, is_causal=causal),
        {"torch": lambda q, k, v, live: scaled_dot_product_attention(q, k, v, live, is_causal=causal)},
        peer=False,
        operations=(2 if causal else 4) * batch * heads * rows * keys * head_dim,
        show_memory=True,
    )


CASES = [
    # The middle block of an image VAE at 512, 1024 and 2048 pixels, and of Wan's.
    _attention(1, 1, 4096, 4096, 512),
    _attention(1, 1, 16384, 16384, 512),
    _attention(1, 1, 65536, 65536, 512),
    _attention(1, 1, 6240, 6240, 384),
    # Stable Diffusion 1.5 and XL.
    _attention(2, 8, 4096, 4096, 40),
    _attention(2, 10, 4096, 4096, 64),
    _attention(2, 20, 1024, 77, 64),
    # Flux, Wan's cross-attention and a text encoder.
    _attention(1, 24, 4608, 4608, 128),
    _attention(1, 24, 4608, 4608, 128, "padded"),
    _attention(1, 12, 32760, 512, 128),
    _attention(1, 32, 1024, 1024, 128, "causal"),
]
