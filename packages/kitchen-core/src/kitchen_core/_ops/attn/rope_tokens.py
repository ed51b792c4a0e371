"""An RMS norm and RoPE on projected tokens (B, L, heads * D), for one stream or for two joined."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.common.chunks import chunks

_HEAD_DIMS = (8, 16, 32, 64, 128, 256)
_MOST_WIDTH = 8192


class Stream(NamedTuple):
    """out = y * cos + turned(y) * sin, where y = rms_norm(x) * weight and a pair (a, b) turns to (-b, a)."""

    x: Tensor
    # As wide as a head or as x, and the norm is over that many channels. None is no norm.
    weight: Tensor | None = None
    # (L, R) or (B, L, R), where R is x's width, or the first channels of each head. None is no rotation.
    # With no `sin`, `cos` holds each pair's cosine and sine side by side.
    cos: Tensor | None = None
    sin: Tensor | None = None


def takes_tokens(width: int, head_dim: int, rotated: int = 0, split_half: bool = False) -> bool:
    """Whether the op takes these sizes. `rotated` is R."""
    whole = rotated == width and not split_half
    fits = rotated % (16 if split_half else 8) == 0 and (rotated <= head_dim or whole)
    return fits and head_dim in _HEAD_DIMS and width % head_dim == 0 and 0 < width <= _MOST_WIDTH


def streams_of(args: Sequence[Any]) -> Iterator[tuple[Stream, tuple[int, int]]]:
    """Each with its first row in the result, and in its tables. A second may go on in the first's."""
    first, second = Stream(*args[:4]), Stream(*args[4:8])
    yield first, (0, 0)
    if second.x is not None:
        rows = first.x.shape[1]
        if second.cos is None:
            yield second._replace(cos=first.cos, sin=first.sin), (rows, rows)
        else:
            yield second, (rows, 0)


def _check(name: str, *args: Any) -> None:
    head_dim, eps, split_half = args[-3:]
    checks.tensor(name, "x", args[0], FLOATS, ndim=3)
    checks.finite(name, "eps", eps, at_least=0)
    (batch, _, width), device = args[0].shape, args[0].device
    for (x, weight, cos, sin), (_, first) in streams_of(args):
        checks.tensor(name, "x", x, (args[0].dtype,), ndim=3, device=device)
        checks.tensor(name, "x", x, FLOATS, shape=(batch, x.shape[1], width))
        if weight is not None:
            checks.tensor(name, "weight", weight, FLOATS, ndim=1, device=device)
            checks.one_of(name, "the length of weight", len(weight), (head_dim, width))
        if cos is not None:
            checks.tensor(name, "cos", cos, FLOATS, device=device)
            if (
                cos.shape[:-2] not in ((), (1,), (batch,))
                or cos.ndim < 2
                or cos.shape[-2] < first + x.shape[1]
            ):
                checks.refuse(
                    name, "cos", f"of shape {tuple(cos.shape)}", "(L, R) or (B, L, R), with x's rows"
                )
            if sin is not None or split_half:
                checks.tensor(name, "sin", sin, FLOATS, shape=cos.shape, device=device)
        if not takes_tokens(width, head_dim, 0 if cos is None else cos.shape[-1], split_half):
            allowed = (
                f"at most {_MOST_WIDTH} wide, in heads of {checks.either(_HEAD_DIMS)} that the tables fit"
            )
            checks.refuse(name, "x", f"of shape {tuple(x.shape)}", allowed)


def _outputs(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(len(x), x.shape[1] + (0 if rest[3] is None else rest[3].shape[1]), x.shape[2])


def _rotated(y: Tensor, cos: Tensor, sin: Tensor | None, head_dim: int, split_half: bool) -> Tensor:
    if sin is None:
        cos, sin = (cos[..., start::2].repeat_interleave(2, -1) for start in (0, 1))
    width = cos.shape[-1]
    y = y.unflatten(-1, (-1, max(head_dim, width)))
    axis = -2 if split_half else -1
    a, b = y[..., :width].unflatten(-1, (2, -1) if split_half else (-1, 2)).unbind(axis)
    turned = torch.stack((-b, a), axis).flatten(-2)
    front = y[..., :width] * cos.unsqueeze(-2) + turned * sin.unsqueeze(-2)
    return torch.cat((front, y[..., width:]), -1).flatten(-2)


def _reference(out: Tensor, *args: Any) -> None:
    head_dim, eps, split_half = args[-3:]
    for (x, weight, cos, sin), (first, first_in_tables) in streams_of(args):
        for rows in chunks(x.shape[1], 4 * len(x) * x.shape[2]):
            y, count = x[:, rows].float().contiguous(), rows.stop - rows.start
            if weight is not None:
                y = y.unflatten(-1, (-1, len(weight)))
                mean_square = codes.finite_or_nan(y.square().mean(-1, keepdim=True))
                y = (y * (mean_square + eps).rsqrt() * weight).flatten(-2)
            if cos is not None:
                own = -2, first_in_tables + rows.start, count
                y = _rotated(
                    y, cos.narrow(*own), None if sin is None else sin.narrow(*own), head_dim, split_half
                )
            out.narrow(1, first + rows.start, count).copy_(y)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 2, 5, 192).bfloat16()
    weight, (cos, sin) = draws.normal(generator, 192), draws.normal(generator, 2, 5, 192)
    joined = x[:, :2], weight[:64], cos[:, :64], sin[:, :64], x[:, 2:], weight[64:128], None, None
    yield Sample("two streams", (*joined, 64, 1e-6, False), 1e-3)
    yield Sample("across heads, complex", (x, weight, cos, *[None] * 5, 64, 1e-6, False), 1e-3)
    yield Sample("split halves", (x, None, cos[:, :48], sin[:, :48], *[None] * 4, 64, 1e-6, True), 1e-3)


ROPE_TOKENS = Op(
    "rope_tokens(Tensor x, Tensor? weight, Tensor? cos, Tensor? sin, Tensor? x2, Tensor? weight2, "
    "Tensor? cos2, Tensor? sin2, int head_dim, float eps, bool split_half) -> Tensor",
    "kitchen-attn",
    _check,
    _outputs,
    _reference,
    _samples,
)


def rope_tokens(
    streams: Sequence[Stream], head_dim: int, eps: float = 0.0, split_half: bool = False
) -> Tensor:
    """One or two streams, end to end. Pairs are neighbours, or with `split_half` lie R / 2 apart."""
    second = streams[1] if len(streams) > 1 else (None,) * 4
    return replayed(ROPE_TOKENS, *streams[0], *second, head_dim, eps, split_half)
