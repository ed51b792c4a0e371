"""Exact attention within a window around each token of a video or a picture."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.attn.sol_attn import default_scale
from kitchen_core._ops.attn.window_reference import CAUSAL, CENTRED, RULES, SLIDING, Windows, attend
from kitchen_core._ops.common import draws, forms

_LARGEST = 1 << 29


def _check(op: str, *args: Any) -> None:
    q, k, v, rules, span, heights, widths, scale = Windows(*args)
    checks.tensor(op, "q", q, FLOATS, ndim=6)
    checks.tensor(op, "k", k, (q.dtype,), ndim=6, device=q.device)
    batch, planes, height, width, heads, channels = q.shape
    _, key_planes, _, _, key_heads, _ = k.shape
    fits = k.shape == (batch, key_planes, height, width, key_heads, channels) and key_planes >= planes
    if not fits or heads % max(1, key_heads) or (heads and not key_heads):
        shape = f"({batch}, Tk, {height}, {width}, Hk, {channels})"
        allowed = f"of shape {shape}, with Tk >= {planes} and Hk dividing {heads}"
        checks.refuse(op, "k", f"of shape {tuple(k.shape)}", allowed)
    checks.tensor(op, "v", v, (q.dtype,), shape=k.shape, device=q.device)
    checks.finite(op, "scale", scale)
    if len(rules) != 3 or any(rule not in RULES for rule in rules):
        checks.refuse(op, "rules", rules, "three of 0, 1 and 2")
    if len(heights) != len(widths) or len(heights) not in (1, key_planes):
        checks.refuse(
            op, "windows", f"{len(heights)} pairs", f"one pair, or one for each of {key_planes} planes"
        )
    _sizes(op, "a window's size", [span, *heights, *widths])


def _sizes(op: str, argument: str, sizes: Sequence[Any]) -> list[int]:
    """Beyond any grid's extent, all sizes are alike."""
    if not all(
        isinstance(size, (int, torch.SymInt)) and not isinstance(size, bool) and size > 0 for size in sizes
    ):
        checks.refuse(op, argument, repr(list(sizes)), "of integers of at least 1")
    return [min(size, _LARGEST) for size in sizes]


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """The first takes boxes that span planes, and the second flat ones."""
    # Rounding the weights and the result costs 0.6 of these.
    for dtype, tolerance in [(torch.float16, 5e-4), (torch.bfloat16, 4e-3)]:
        q, k, v = draws.normal(generator, 3, 1, 3, 4, 7, 1, 64).to(dtype)
        yield Sample(f"{dtype}, D = 64", Windows(q, k, v, [SLIDING] * 3, 3, [3], [5], 0.125), tolerance)
        q, k, v = draws.normal(generator, 3, 1, 2, 5, 7, 1, 128).to(dtype)
        call = Windows(q[:, 1:], k, v, [CAUSAL, CENTRED, CENTRED], 2, [3, 5], [4, 7], 0.1)
        yield Sample(f"{dtype}, D = 128", call, tolerance)


WINDOW_ATTENTION = Op(
    "window_attention(Tensor q, Tensor k, Tensor v, int[] rules, SymInt span, SymInt[] heights, "
    "SymInt[] widths, float scale) -> Tensor",
    "kitchen-attn",
    _check,
    lambda q, *_: q.new_empty(q.shape),
    lambda out, *args: attend(out, Windows(*args)),
    _samples,
)


def _neighbourhood(
    op: str, axes: int, q: Tensor, k: Tensor, v: Tensor, size: Any, causal: Any, scale: Any
) -> Tensor:
    checks.tensor(op, "q", q, FLOATS, ndim=axes + 3)
    for name, other in (("k", k), ("v", v)):
        checks.tensor(op, name, other, (q.dtype,), shape=q.shape, device=q.device)
    sizes, flags = (list(x) if isinstance(x, (list, tuple)) else [x] * axes for x in (size, causal))
    for name, values in (("kernel_size", sizes), ("is_causal", flags)):
        if len(values) != axes:
            checks.refuse(op, name, repr(values), f"one value, or {axes}")
    if not all(flag in (None, False, True) for flag in flags):
        checks.refuse(op, "is_causal", f"{causal!r:.80}", f"None, a bool, or {axes} of them")
    t, h, w = [1] * (3 - axes) + _sizes(op, "kernel_size", sizes)
    rules = [SLIDING] * (3 - axes) + [CAUSAL if flag else SLIDING for flag in flags]
    checks.finite(op, "scale", scale := default_scale(scale, q.shape[-1]))
    if axes == 3:
        return WINDOW_ATTENTION.prechecked(q, k, v, rules, t, [h], [w], scale)
    return WINDOW_ATTENTION.prechecked(q[:, None], k[:, None], v[:, None], rules, t, [h], [w], scale)[:, 0]


@public(WINDOW_ATTENTION)
def na3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int | Sequence[int],
    is_causal: bool | Sequence[bool] | None = None,
    scale: float | None = None,
) -> Tensor:
    """Neighbourhood attention on (B, T, H, W, heads, D). The result is contiguous.

    On each axis a query sees the `kernel_size` keys around it, moved inward at a border; or if that axis
    `is_causal`, those that end with its own.
    """
    return replayed(
        _neighbourhood, "na3d", 3, q, k, v, forms.numbers(kernel_size), forms.numbers(is_causal), scale
    )


@public(WINDOW_ATTENTION)
def na2d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int | Sequence[int],
    is_causal: bool | Sequence[bool] | None = None,
    scale: float | None = None,
) -> Tensor:
    """`na3d` on (B, H, W, heads, D)."""
    return replayed(
        _neighbourhood, "na2d", 2, q, k, v, forms.numbers(kernel_size), forms.numbers(is_causal), scale
    )


def _in_windows(q: Tensor, k: Tensor, v: Tensor, windows: Any, span: Any, clamp: bool, scale: Any) -> Tensor:
    op = WINDOW_ATTENTION.name
    checks.tensor(op, "q", q, FLOATS, ndim=6)
    listed = isinstance(windows, (list, tuple)) and len(windows) > 0 and isinstance(windows[0], (list, tuple))
    pairs = windows if listed else [windows]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        checks.refuse(
            op, "windows", f"{windows!r:.80}", "a pair (height, width), or one for each plane of keys"
        )
    heights, widths = (_sizes(op, "windows", [pair[axis] for pair in pairs]) for axis in (0, 1))
    (span,) = _sizes(op, "temporal_window", [_LARGEST if span is None else span])
    rule = SLIDING if clamp else CENTRED
    return WINDOW_ATTENTION(
        q, k, v, [CAUSAL, rule, rule], span, heights, widths, default_scale(scale, q.shape[5])
    )


def _as_the_registry_calls(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kh: list[int],
    kw: list[int],
    temporal_window: int,
    clamp: bool,
    scale: Any = None,
) -> Tensor:
    return window_attention(q, k, v, list(zip(kh, kw, strict=True)), temporal_window, clamp, scale)


@public(WINDOW_ATTENTION, for_peer=_as_the_registry_calls)
def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    windows: Sequence[int] | Sequence[Sequence[int]],
    temporal_window: int | None = None,
    clamp: bool = True,
    scale: float | None = None,
) -> Tensor:
    """Attention of q (B, Tq, H, W, heads, D), the last Tq planes, to k and v (B, Tk, H, W, Hk, D).

    A query sees the `temporal_window` planes that end with its own, and in each a window around itself.
    `windows` is (height, width), or that for each plane of keys. At a border it moves inward, or is cut.
    """
    return replayed(_in_windows, q, k, v, windows, temporal_window, bool(clamp), scale)
