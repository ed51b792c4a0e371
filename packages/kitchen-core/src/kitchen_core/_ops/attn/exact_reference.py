"""Exact attention in plain fp32 PyTorch, a few heads and queries at a time."""

import math

import torch
from torch import Tensor

from kitchen_core._ops.common.chunks import chunks

_LOWEST = torch.finfo(torch.float32).min


def _widened(x: Tensor) -> Tensor:
    """In fp32, with NaN for an infinity, whose score of -inf would otherwise pass for a mask."""
    return x.float().contiguous().nan_to_num(math.nan, math.nan, math.nan)


def attend_in_pieces(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool
) -> None:
    (batch, heads, rows, channels), (_, key_heads, keys, _) = q.shape, k.shape
    group = heads // key_heads
    for item in range(batch):
        for some in chunks(key_heads, keys * max(2 * channels, group * rows)):
            at = item, slice(some.start * group, some.stop * group)
            own_k, own_v = _widened(k[item, some]), _widened(v[item, some])
            if mask is not None or causal:
                # No weight is small enough to hide a NaN, so it moves to the key, whose score can be masked.
                own_k.masked_fill_(own_v.isnan().any(-1, keepdim=True), math.nan)
                own_v.nan_to_num_(0)
            for part in chunks(rows, len(own_k) * group * max(keys, channels)):
                queries = _widened(q[at][:, part])
                seen = min(keys, part.stop) if causal else keys
                scores = (queries.view(len(own_k), -1, channels) @ own_k[:, :seen].mT).mul_(scale)
                scores = scores.view(len(queries), -1, seen)
                if mask is not None:
                    _add_mask(scores, mask.expand(batch, heads, rows, keys)[at][:, part, :seen])
                if causal:
                    _add_mask(scores, torch.ones_like(scores[0], dtype=torch.bool).tril_(part.start))
                top = scores.amax(-1, keepdim=True).clamp_min_(_LOWEST)
                weights = scores.sub_(top).exp_()
                total = weights.sum(-1, keepdim=True).masked_fill_(queries.isnan().any(-1, True), math.nan)
                sums = (weights.view(len(own_k), -1, seen) @ own_v[:, :seen]).view(queries.shape)
                out[at][:, part] = sums.div_(total.masked_fill(total == 0, 1))
                if lse.numel():
                    lse[at][:, part] = (top + total.log())[..., 0]


def _add_mask(scores: Tensor, mask: Tensor) -> None:
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -math.inf)
    else:
        scores.add_(mask).masked_fill_(mask == -math.inf, -math.inf)
