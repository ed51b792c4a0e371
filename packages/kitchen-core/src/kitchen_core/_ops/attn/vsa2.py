"""VSA2: a video's tiles attend to the tiles that a head's coarse scores rank highest, and all to the text."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.functions import public
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.listed import LISTED_ATTENTION
from kitchen_core._ops.attn.sol_attn import default_scale
from kitchen_core._ops.common import forms
from kitchen_core._ops.common.chunks import chunks

_TILE, _CELL, _TEXT_RUN, _CHANNELS = (4, 4, 8), 2, 128, 128
_CELLS_IN_TILE = math.prod(_TILE) // _CELL**3


class _Layout(NamedTuple):
    """A unit is a run of text, or a tile. Each takes as many of the kernel's blocks as it fills."""

    # (units, 128): the tokens of each, cell by cell, with -1 for those that do not exist.
    tokens: Tensor
    texts: int
    # Of each block: its unit, and how many rows it has. Of each row: its token. Of each token: its row.
    block_unit: Tensor
    block_len: Tensor
    row_token: Tensor
    token_row: Tensor


def _layout(thw: Sequence[int], text_len: int, device: torch.device) -> _Layout:
    video = torch.arange(text_len, text_len + math.prod(thw), device=device).view(*thw)
    ends = [-extent % side for extent, side in zip(thw, _TILE, strict=True)]
    video = functional.pad(video, (0, ends[2], 0, ends[1], 0, ends[0]), value=-1)
    split = [
        n
        for extent, side in zip(video.shape, _TILE, strict=True)
        for n in (extent // side, side // _CELL, _CELL)
    ]
    tiles = video.view(split).permute(0, 3, 6, 1, 4, 7, 2, 5, 8).reshape(-1, _TEXT_RUN)
    text = functional.pad(torch.arange(text_len, device=device), (0, -text_len % _TEXT_RUN), value=-1)
    tokens = torch.cat((text.view(ceil_div(text_len, _TEXT_RUN), _TEXT_RUN), tiles))

    # Counted on the host, which then need not wait for the GPU.
    sides = [
        [min(side, extent - at) for at in range(0, extent, side)]
        for extent, side in zip(thw, _TILE, strict=True)
    ]
    counts = [min(_TEXT_RUN, text_len - at) for at in range(0, text_len, _TEXT_RUN)]
    blocks = sum(
        ceil_div(count, BLOCK) for count in counts + [t * h * w for t, h, w in itertools.product(*sides)]
    )

    halves = tokens.gather(1, (tokens < 0).byte().argsort(dim=1, stable=True)).view(-1, BLOCK)
    filled = (halves[:, 0] < 0).byte().argsort(stable=True)[:blocks]
    rows = halves[filled]
    token_row = rows.flatten().argsort()[blocks * BLOCK - text_len - math.prod(thw) :]
    row_token = torch.where(rows < 0, rows[:, :1], rows).flatten()
    return _Layout(
        tokens, len(counts), filled // 2, (rows >= 0).sum(1, dtype=torch.int32), row_token, token_row
    )


def _means(x: Tensor, rows: Tensor, exists: Tensor) -> Tensor:
    """Of x (B, T, D), over the last axis of `rows`."""
    total = x[:, rows].masked_fill(~exists[..., None], 0).sum(-2, dtype=torch.float32)
    return total / exists.sum(-1, keepdim=True).clamp_min(1)


def _partners(q: Tensor, k: Tensor, exists: Tensor, pairs: int) -> Tensor:
    """From the cells' means (B, cells, D), q's being scaled: which tiles (B, tiles, tiles) see each other."""
    tiles, scores = len(exists) // _CELLS_IN_TILE, []
    for part in chunks(tiles, _CELLS_IN_TILE * len(q) * len(exists)):
        cells = slice(part.start * _CELLS_IN_TILE, part.stop * _CELLS_IN_TILE)
        weights = (q[:, cells] @ k.mT).masked_fill(~exists, -math.inf).softmax(-1) * exists[cells, None]
        scores.append(weights.view(len(q), -1, _CELLS_IN_TILE, tiles, _CELLS_IN_TILE).sum((2, 4)))
    ranked = torch.cat(scores, 1).flatten(1)
    keep = torch.zeros_like(ranked, dtype=torch.bool).scatter(
        1, ranked.topk(min(pairs, tiles**2)).indices, True
    )
    return keep.view(-1, tiles, tiles) | torch.eye(tiles, dtype=torch.bool, device=q.device)


def _check(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    thw: Sequence[int],
    text_len: int,
    topk: int,
) -> None:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    if not isinstance(thw, (list, tuple)) or len(thw) != 3 or not all(type(n) is int and n > 0 for n in thw):
        checks.refuse(op, "thw", repr(thw), "three positive integers")
    for argument, value in (("text_len", text_len), ("topk", topk)):
        if type(value) is not int or value < 0:
            checks.refuse(op, argument, repr(value), "an integer of at least 0")
    shape = (q.shape[0], text_len + math.prod(thw), q.shape[2], _CHANNELS)
    for argument, tensor in (("q", q), ("k", k), ("v", v)):
        checks.tensor(op, argument, tensor, (q.dtype,), shape=shape, device=q.device)
    if gate is not None:
        checks.tensor(op, "gate", gate, FLOATS, ndim=4, device=q.device)
        checks.tensor(op, "gate", gate, FLOATS, shape=(shape[0], min(shape[1], gate.shape[1]), *shape[2:]))


def _orders(op: str, q: Tensor, token_order: Tensor | None) -> tuple[Tensor, Tensor]:
    """The input row of each token, and the token of each input row."""
    rows = torch.arange(q.shape[1], device=q.device)
    if token_order is None:
        return rows, rows
    checks.tensor(
        op, "token_order", token_order, (torch.int32, torch.int64), shape=rows.shape, device=q.device
    )
    input_row = token_order.argsort(stable=True)
    # A check would wait for a GPU. There the values count by their rank, which no index can overrun.
    tokens = input_row.argsort()
    is_readable = type(token_order) is Tensor and token_order.is_cpu and not torch.compiler.is_compiling()
    if is_readable and not tokens.equal(token_order.long()):
        missing = int(rows[~torch.isin(rows, token_order)][0])
        checks.refuse(op, "token_order", f"without {missing}", f"a permutation of 0 to {len(rows) - 1}")
    return input_row, tokens


@public(LISTED_ATTENTION)
def vsa2_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    thw: Sequence[int],
    text_len: int,
    topk: int,
    scale: float | None = None,
    token_order: Tensor | None = None,
) -> Tensor:
    """Sparse attention on (B, T, H, 128): `text_len` tokens of text, then a video of `thw` in raster order.

    Each head keeps `topk` pairs of 4 x 4 x 8 tiles for each tile. `gate` weighs a coarse attention among the
    tiles' means, which is added. Row r holds token `token_order[r]`. docs/ops/windows.md has the steps.
    """
    op, (thw, text_len, topk) = "vsa2_attn", checks.plain((thw, text_len, topk))
    _check(op, q, k, v, gate, thw, text_len, topk)
    checks.finite(op, "scale", scale := default_scale(scale, _CHANNELS))
    input_row, tokens = _orders(op, q, token_order)
    layout, out = _layout(thw, text_len, q.device), q.new_empty(q.shape)
    texts, exists, rows = layout.texts, layout.tokens >= 0, input_row[layout.tokens]
    cells, in_cells = (x[texts:].view(-1, _CELL**3) for x in (rows, exists))
    sources, places = input_row[layout.row_token], layout.token_row[tokens]

    with forms.no_autocast(q.device):
        # Some heads at a time, which bounds the reordered copies.
        for some in chunks(q.shape[2], len(q) * q.shape[1] * _CHANNELS // 8) if len(q) else ():
            keep = []
            for head in range(some.start, some.stop):
                mean_q, mean_k = (_means(x[:, :, head].detach(), cells, in_cells) for x in (q, k))
                partners = _partners(mean_q * scale, mean_k, in_cells.any(1), (len(rows) - texts) * topk)
                units = functional.pad(partners, (texts, 0, texts, 0), value=True)
                keep.append(units[:, layout.block_unit[:, None], layout.block_unit])
            gathered = [x[:, sources, some] for x in (q, k, v)]
            out[:, :, some] = LISTED_ATTENTION(*gathered, torch.stack(keep, 1), layout.block_len, scale)[
                :, places
            ]
        if gate is not None:
            gated = slice(gate.shape[1])
            unit = layout.block_unit[places[gated] // BLOCK]
            for head in range(q.shape[2]):
                mean_q, mean_k, mean_v = (_means(x[:, :, head], rows, exists) for x in (q, k, v))
                coarse = ((mean_q * scale @ mean_k.mT).softmax(-1) @ mean_v)[:, unit] * gate[:, :, head]
                out[:, gated, head] = out[:, gated, head] + coarse.masked_fill((unit < texts)[:, None], 0)
    return out
