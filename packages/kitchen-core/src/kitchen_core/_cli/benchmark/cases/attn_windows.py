"""Attention within windows, at the shapes of LTX's decoder and RelayVSR, and decode attention."""

import math
from typing import Any

import torch

from kitchen_core._base.bench_case import Case, normal


def _na3d(group: str, shape: tuple[int, ...], window: tuple[int, int, int]) -> Case:
    return Case(
        f"attn/{group}",
        f"{'x'.join(map(str, shape[1:]))}-window{'x'.join(map(str, window))}",
        lambda: tuple(normal(*shape) for _ in range(3)),
        lambda library, q, k, v: library.na3d(q, k, v, list(window)),
        operations=4 * math.prod(shape) * math.prod(window),
        show_memory=True,
    )


def _window(
    label: str, planes: tuple[int, int], heads: tuple[int, int], window: tuple[int, int], **options: Any
) -> Case:
    """`planes` and `heads` are of the queries, and of the keys."""
    shapes = [(1, t, 48, 80, count, 128) for t, count in zip(planes, heads, strict=True)]
    return Case(
        "attn/window_attention",
        label,
        lambda: (normal(*shapes[0]), normal(*shapes[1]), normal(*shapes[1])),
        lambda library, q, k, v: library.window_attention(q, k, v, window, **options),
    )


def _decode(batch: int, heads: int, key_heads: int, slots: int) -> Case:
    def inputs() -> tuple[Any, ...]:
        k, v = (normal(batch, slots, key_heads, 128) for _ in range(2))
        return normal(batch, 1, heads, 128), k, v, torch.full((batch,), slots, dtype=torch.int32)

    return Case(
        "attn/decode",
        f"B{batch}-H{heads}-Hk{key_heads}-{slots}",
        inputs,
        lambda library, *given: library.flash_attention_decode(*given),
        bytes_moved=4 * batch * slots * key_heads * 128,
    )


def _decode_steps(steps: int, heads: int, key_heads: int, slots: int) -> Case:
    def inputs() -> tuple[Any, ...]:
        k, v = (normal(1, key_heads, slots, 256) for _ in range(2))
        return normal(1, heads, steps, 256), k, v, torch.full((1,), slots, dtype=torch.int32)

    return Case(
        "attn/decode-gqa",
        f"S{steps}-H{heads}-Hk{key_heads}-{slots}",
        inputs,
        lambda library, *given: library.flash_attention_decode_gqa(*given),
        bytes_moved=4 * slots * key_heads * 256,
    )


def _vsa2(thw: tuple[int, int, int], text: int, heads: int, topk: int) -> Case:
    return Case(
        "attn/vsa2_attn",
        f"{'x'.join(map(str, thw))}-H{heads}-top{topk}",
        lambda: tuple(normal(1, text + math.prod(thw), heads, 128) for _ in range(4)),
        lambda library, *given: library.vsa2_attn(*given, thw, text, topk),
    )


CASES = [
    _na3d("na3d", (1, 25, 128, 192, 4, 64), (11, 11, 11)),
    _na3d("na3d-small", (1, 15, 44, 80, 16, 64), (3, 7, 7)),
    _na3d("na3d-small", (1, 29, 44, 80, 8, 64), (3, 5, 5)),
    _window("clamped-22x40", (2, 5), (12, 12), (22, 40), temporal_window=4),
    _window("cut-48x48", (1, 2), (16, 4), (48, 48), clamp=False),
    _decode(2, 16, 8, 1024),
    _decode(2, 32, 8, 8192),
    *(_decode_steps(steps, 16, 4, 8192) for steps in (1, 4)),
    _vsa2((20, 32, 48), 512, 24, 24),
]
