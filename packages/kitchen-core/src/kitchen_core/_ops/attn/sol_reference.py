"""Sol-Attn in plain fp32 PyTorch. docs/ops/attention.md has the formulas and the names used here.

It works on a few heads and a few query blocks at a time. Scores and weights are in log2 units.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kitchen_core._base.rounding import ceil_div, round_up
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.masks import LOG2_E, LOWEST, log2_bias, mask_far_keys
from kitchen_core._ops.common.chunks import chunks

# A block is pooled without its biases. That would bring a key with one below this back to life.
_FAINT = -30 * LOG2_E


class Options(NamedTuple):
    """What follows q, k and v in a call, checked and with its defaults filled in."""

    tau: float
    scale: float
    sinks: list[int]  # the first and the end key block, then the first and the end query block
    key_bias: Tensor | None  # (B or 1, Tk)
    topk_ratio: float
    tail: bool
    block_len: Tensor | None
    coarse_gate: Tensor | None
    token_aug: int
    q_offset: int

    def band(self, ordered: bool) -> tuple[int, int]:
        """The least and the greatest j - i of the blocks that are exact for being near."""
        return (0, 0) if ordered else (self.q_offset // BLOCK - 1, ceil_div(self.q_offset, BLOCK) + 1)

    def top_count(self, key_blocks: int) -> int:
        """How many blocks top-k routing keeps."""
        ranked = key_blocks - (min(self.sinks[1], key_blocks) - min(self.sinks[0], key_blocks))
        return max(0, min(ranked - 1, max(1, round(self.topk_ratio * ranked))))


def softmax_average(*terms: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The average of values under weights 2^score over all (scores, values), and log2 of the total weight."""
    top = torch.stack([scores.amax(-1, keepdim=True) for scores, _ in terms]).amax(0).clamp_min(LOWEST)
    total, weighted = torch.zeros_like(top), top.new_zeros(())
    for scores, values in terms:
        weights = (scores - top).exp2_()
        total, weighted = total + weights.sum(-1, keepdim=True), weighted + weights @ values
    return weighted / total.masked_fill(total == 0, 1), (top + total.log2())[..., 0]


def live_rows(rows: int, block_len: Tensor | None, device: torch.device) -> Tensor:
    index = torch.arange(round_up(rows, BLOCK), device=device).view(-1, BLOCK)
    live = index < rows
    return live if block_len is None else live & (index % BLOCK < block_len.clamp_min(1)[:, None])


def _blocks(x: Tensor, keep: Tensor) -> Tensor:
    """(heads, rows, D) as fp32 (heads, blocks, 64, D), with zeros in the rows not kept."""
    padded = pad(x.float(), (0, 0, 0, keep.numel() - x.shape[1])).contiguous()
    return padded.unflatten(1, keep.shape).masked_fill(~keep[..., None], 0)


class _Heads:
    """Some heads of one batch item: their rows in blocks, and the summaries that routing needs."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options, ordered: bool):
        self.options, self.ordered = options, ordered
        live_q = live_rows(q.shape[1], options.block_len, q.device)
        live = live_rows(k.shape[1], options.block_len, q.device)
        self.bias = torch.zeros(live.shape, dtype=torch.float32, device=q.device)
        if bias is not None:
            self.bias.view(-1)[: len(bias)] = log2_bias(bias)
        self.bias.masked_fill_(~live, -math.inf)
        mask_far_keys(self.bias.view(-1))
        weighed = self.bias != -math.inf
        self.holds_masked = (live & (self.bias < _FAINT)).any(1)
        self.has_weight = weighed.any(1)
        self.counts = live.sum(1).float()

        self.q = _blocks(q, live_q) * (options.scale * LOG2_E)
        self.centroids = self.q.nan_to_num(0, 0, 0).sum(2) / live_q.sum(1, keepdim=True)
        keys = _blocks(k, live)
        keys.masked_fill_(~weighed[..., None] & ~keys.isfinite(), 0)
        key_means = keys.sum(2) / self.counts[:, None]
        self.mu = key_means.mean(1, keepdim=True)
        self.key_means = key_means - self.mu
        self.variance = self.key_means.square().mean(1, keepdim=True)
        self.k = keys.sub_(self.mu[:, None]).masked_fill_(~weighed[..., None], 0)
        self.v = _blocks(v, weighed)
        self.value_means = self.v.sum(2) / weighed.sum(1, keepdim=True).clamp_min(1)
        if ordered:
            self._pool((self.centroids * live_q.sum(1, keepdim=True)).sum(1) / q.shape[1])

    def _pool(self, mean_query: Tensor) -> None:
        """Each block as the one key that is exact, to first order, around the head's mean query."""
        scores = (self.k @ mean_query[:, None, :, None]).mT + self.bias[:, None]
        keys, weight = softmax_average((scores, self.k))
        self.pooled_keys = keys[:, :, 0]
        self.pooled_values = softmax_average((scores, self.v))[0][:, :, 0]
        self.pooled_bias = (weight - self.pooled_keys @ mean_query[..., None]).mT

    def route(self, part: slice) -> tuple[Tensor, Tensor]:
        """p_ij, and whether j is in E_i, for those query blocks."""
        options, centroids = self.options, self.centroids[:, part]
        p = centroids @ self.key_means.mT
        i = torch.arange(part.start, part.stop, device=p.device)[:, None]
        j = torch.arange(p.shape[-1], device=p.device)
        sink = (j >= options.sinks[0]) & (j < options.sinks[1])
        if not options.topk_ratio:
            exact = p > options.tau * (centroids.square() @ self.variance.mT + 1e-6).sqrt()
        elif count := options.top_count(len(j)):
            exact = p >= p.masked_fill(sink, -math.inf).topk(count).values[..., -1:]
        else:
            exact = torch.zeros_like(p, dtype=torch.bool)
        before, after = options.band(self.ordered)
        band = (j >= i + before) & (j <= i + after)
        return p, exact | band | sink | self.holds_masked | ((i >= options.sinks[2]) & (i < options.sinks[3]))

    def _admit(self, part: slice, p: Tensor, exact: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """token_aug, for each query block: its pair's U_g, the keys admitted, and the others' z_s."""
        blocks = p.shape[1]
        own = torch.arange(blocks, device=p.device)
        partner = (own ^ 1).clamp_max(blocks - 1)
        unrouted = ~(exact | exact[:, partner])
        centroids = self.centroids[:, part]
        z = ((centroids + centroids[:, partner]) / 2) @ self.k.flatten(1, 2).mT + self.bias.flatten()
        z.masked_fill_(~unrouted.repeat_interleave(BLOCK, 2), -math.inf)
        best = torch.maximum(p, p[:, partner]).masked_fill(~unrouted, LOWEST).amax(2, keepdim=True)
        height = z - (best - 8)
        bins = torch.where(height < 24, height * 4, 84 + height / 2).floor().clamp(-1, 127)
        # Whole bins fit from the top down to, but not including, the one with the first key too many.
        budget = self.options.token_aug
        admitted = bins > pad(bins, (0, budget + 1), value=-1).topk(budget + 1).values[..., -1:]
        return unrouted, admitted, z.masked_fill(admitted, -math.inf)

    def attend(self, part: slice) -> tuple[Tensor, Tensor]:
        """The output and the natural log-sum-exp of those query blocks' rows."""
        p, exact = self.route(part)
        q, values = self.q[:, part].flatten(1, 2), self.v.flatten(1, 2)
        exact_keys = exact.repeat_interleave(BLOCK, 2)
        shared = [((p + self.counts.log2()).masked_fill(exact, -math.inf), self.value_means)]
        if self.options.token_aug:
            unrouted, admitted, z = self._admit(part, p, exact)
            exact_keys |= admitted
            shared = [(shared[0][0].masked_fill(unrouted, -math.inf), self.value_means), (z, values)]

        scores = q @ self.k.flatten(1, 2).mT
        hidden = torch.where(exact_keys, self.bias.flatten(), -math.inf)
        scores.unflatten(1, (-1, BLOCK)).add_(hidden[:, :, None])
        terms = [(scores, values)]
        if self.options.tail and self.ordered:
            pooled = q @ self.pooled_keys.mT + self.pooled_bias
            pooled.masked_fill_(exact.repeat_interleave(BLOCK, 1), -math.inf)
            terms.append((pooled, self.pooled_values))
        out, weight = softmax_average(*terms)
        if self.options.tail and not self.ordered:
            tail, tail_weight = (x.repeat_interleave(BLOCK, 1) for x in softmax_average(*shared))
            both = torch.stack([weight, tail_weight], -1)[:, :, None]
            out, weight = (x[:, :, 0] for x in softmax_average((both, torch.stack([out, tail], -2))))
        return out, (weight + (q @ self.mu.mT)[..., 0]) / LOG2_E

    def coarse(self, part: slice) -> Tensor:
        p = (self.centroids[:, part] @ self.key_means.mT).masked_fill(~self.has_weight, -math.inf)
        return softmax_average((p, self.value_means))[0].repeat_interleave(BLOCK, 1)


def attend(
    out: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, options: Options, order: Tensor | None
) -> None:
    """Fill `out`, and `lse` if given. `order` is (B, H, T), from position to source row."""
    batch, rows, heads, channels = q.shape
    for item in range(batch):
        bias = None if options.key_bias is None else options.key_bias[item % len(options.key_bias)]
        for some in chunks(heads, k.shape[1] * max(4 * channels, 2 * BLOCK)):
            qs, ks, vs, result = (x[item, :, some].transpose(0, 1) for x in (q, k, v, out))
            source = torch.arange(rows, device=q.device).expand(len(qs), -1)
            if order is not None:
                source = order[item, some].long()
                qs, ks, vs = (x.take_along_dim(source[..., None], 1) for x in (qs, ks, vs))
            group = _Heads(qs, ks, vs, bias, options, order is not None)
            head = torch.arange(len(qs), device=q.device)[:, None]
            blocks = group.q.shape[1]
            for pairs in chunks(ceil_div(blocks, 2), 2 * BLOCK * len(qs) * k.shape[1]):
                part = slice(2 * pairs.start, min(2 * pairs.stop, blocks))
                span = slice(part.start * BLOCK, min(part.stop * BLOCK, rows))
                count = span.stop - span.start
                values, weight = (x[:, :count] for x in group.attend(part))
                if options.coarse_gate is not None:
                    gate = options.coarse_gate[item, span, some].transpose(0, 1)
                    values = values + gate * group.coarse(part)[:, :count]
                result[head, source[:, span]] = values.to(out.dtype)
                if lse is not None:
                    lse[item, some][head, source[:, span]] = weight


def exact_shares(
    q: Tensor,
    k: Tensor,
    scale: float,
    taus: Sequence[float],
    sinks: tuple[int, int] | None,
    bias: Tensor | None,
) -> Tensor:
    """Of (heads, T, D): the share of block pairs that is exact at each tau. Both sides have these sinks."""
    options = Options(0.0, scale, [*(sinks or (0, 0))] * 2, None, 0.0, True, None, None, 0, 0)
    group, shares = _Heads(q, k, k, bias, options, False), []
    for tau in taus:
        group.options = options._replace(tau=tau)
        shares.append(group.route(slice(0, group.q.shape[1]))[1].float().mean())
    return torch.stack(shares)
