"""Attention in windows, in plain fp32 PyTorch: a box of queries at a time, against the keys that they see."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from kitchen_core._ops.attn.exact_reference import attend_in_pieces

# A window lies around its query and is moved inside the grid; or ends with it; or lies around it and is cut.
RULES = SLIDING, CAUSAL, CENTRED = range(3)
_BOX = (4, 16, 16)


class Windows(NamedTuple):
    """The op's arguments. Query plane t stands at key plane t + Tk - Tq."""

    q: Tensor
    k: Tensor
    v: Tensor
    rules: list[int]
    span: int
    # One of each, or one for each plane of keys.
    heights: list[int]
    widths: list[int]
    scale: float


def _visible(queries: range, rule: int, sizes: list[int], length: int) -> tuple[slice, Tensor]:
    """The keys that any of the queries sees, and for each size which of them does: (sizes, queries, keys)."""
    size = torch.tensor(sizes, device="cpu")[:, None, None]

    def first_key(index: Tensor) -> Tensor:
        first = index - (size - 1 if rule == CAUSAL else size // 2)
        return first.minimum(length - size).clamp_min(0) if rule == SLIDING else first

    first = first_key(torch.arange(queries.start, queries.stop, device="cpu")[:, None])
    keys = slice(max(0, int(first.min())), min(length, int((first + size).max())))
    index = torch.arange(keys.start, keys.stop, device="cpu")
    return keys, (first <= index) & (index < first + size)


def attend(out: Tensor, call: Windows) -> None:
    q, k, v = call[:3]
    ahead = k.shape[1] - q.shape[1]
    starts = [range(0, extent, step) for extent, step in zip(q.shape[1:4], _BOX, strict=True)]
    for corner in itertools.product(*starts):
        t, h, w = (
            range(at, min(at + step, end)) for at, step, end in zip(corner, _BOX, q.shape[1:4], strict=True)
        )
        planes, in_t = _visible(
            range(t.start + ahead, t.stop + ahead), call.rules[0], [call.span], k.shape[1]
        )
        own = planes if len(call.heights) > 1 else slice(1)
        lines, in_h = _visible(h, call.rules[1], call.heights[own], k.shape[2])
        columns, in_w = _visible(w, call.rules[2], call.widths[own], k.shape[3])
        in_t, in_h, in_w = (
            mask.to(q.device) for mask in (in_t[0], in_h.transpose(0, 1), in_w.transpose(0, 1))
        )
        mask = in_t[:, None, None, :, None, None] & in_h[:, None, :, :, None] & in_w[:, :, None, :]
        box = slice(None), *(slice(axis.start, axis.stop) for axis in (t, h, w))
        rows = [
            x.flatten(1, 3).transpose(1, 2) for x in (q[box], *(x[:, planes, lines, columns] for x in (k, v)))
        ]
        result = torch.empty_like(rows[0])
        attend_in_pieces(
            result,
            result.new_empty(0),
            rows[0],
            rows[1],
            rows[2],
            call.scale,
            mask.flatten(3).flatten(0, 2),
            False,
        )
        out[box] = result.transpose(1, 2).unflatten(1, (len(t), len(h), len(w)))
