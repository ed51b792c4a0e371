"""Sol-Attn's exact stage alone: each block of 64 queries attends to the blocks of keys that a mask keeps."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._ops.attn.attention_samples import with_outliers
from kitchen_core._ops.attn.exact_reference import attend_in_pieces
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.sol_attn import MAX_KEYS
from kitchen_core._ops.attn.sol_reference import live_rows
from kitchen_core._ops.common.chunks import chunks


def _check(op: str, q: Tensor, k: Tensor, v: Tensor, keep: Tensor, block_len: Tensor, scale: float) -> None:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    batch, rows, heads, channels = q.shape
    if rows % BLOCK or rows > MAX_KEYS or not channels:
        checks.refuse(
            op, "q", f"of shape {tuple(q.shape)}", f"(B, T, H, D), in blocks of {BLOCK} up to {MAX_KEYS}"
        )
    for argument, tensor in (("k", k), ("v", v)):
        checks.tensor(op, argument, tensor, (q.dtype,), shape=q.shape, device=q.device)
    blocks = rows // BLOCK
    checks.tensor(op, "keep", keep, (torch.bool,), shape=(batch, heads, blocks, blocks), device=q.device)
    checks.tensor(op, "block_len", block_len, (torch.int32,), shape=(blocks,), device=q.device)
    checks.finite(op, "scale", scale)


def _reference(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, keep: Tensor, block_len: Tensor, scale: float
) -> None:
    live = live_rows(q.shape[1], block_len, q.device)
    for head in range(q.shape[2]):
        result, qs, ks, vs = (x[:, None, :, head] for x in (out, q, k, v))
        for part in chunks(len(live), BLOCK * len(q) * q.shape[1]):
            mask = (keep[:, head, None, part, :, None] & live).flatten(3).repeat_interleave(BLOCK, 2)
            rows = slice(part.start * BLOCK, part.stop * BLOCK)
            attend_in_pieces(result[:, :, rows], out.new_empty(0), qs[:, :, rows], ks, vs, scale, mask, False)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    q, k, v = (x[None, :, None].bfloat16() for x in with_outliers(generator, 192, 192, 128))
    keep = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]], dtype=torch.bool)[None, None]
    yield Sample(
        "three blocks", (q, k, v, keep, torch.full((3,), BLOCK, dtype=torch.int32), 128**-0.5), 0.025
    )


# Only the first `block_len` rows of each block are keys, and the results of the others mean nothing.
LISTED_ATTENTION = Op(
    "listed_attention(Tensor q, Tensor k, Tensor v, Tensor keep, Tensor block_len, float scale) -> Tensor",
    "kitchen-attn",
    _check,
    lambda q, *_: q.new_empty(q.shape),
    _reference,
    _samples,
)
