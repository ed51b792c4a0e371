"""Attention in float64, a query block at a time, straight from the formulas in docs/ops/attention.md."""

import math

import torch


def clustered(batch, rows, heads, channels, dtype=torch.bfloat16, keys=None):
    """q, k and v in (B, T, H, D) whose blocks have means of their own, for routing to find."""

    def one(count, spread):
        means = torch.randn(batch, -(-count // 64), heads, channels).repeat_interleave(64, 1)[:, :count]
        return (spread * torch.randn(batch, count, heads, channels) + means).to(dtype)

    return one(rows, 0.7), one(keys or rows, 0.7), one(keys or rows, 1.0)


def additive(mask):
    return torch.where(mask, 0.0, -math.inf).double() if mask.dtype == torch.bool else mask.double()


def dense(q, k, v, scale=None, attn_mask=None, return_lse=False):
    """In (B, H, L, D)."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + additive(attn_mask)
    out = scores.softmax(-1).nan_to_num(0) @ v
    return (out, scores.logsumexp(-1)) if return_lse else out


def _admitted(z, floor, budget):
    """Which of the scores z (in log2 units) token_aug admits."""
    edges = torch.tensor([0.25 * n for n in range(96)] + [24.0 + 2 * n for n in range(32)]) + floor
    return next(
        (z >= edge for edge in edges if (z >= edge).sum() <= budget), torch.zeros_like(z, dtype=torch.bool)
    )


def _head(
    q, k, v, bias, gate, ordered, scale, tau=1.0, sink_blocks=(0, 0), sink_q=(0, 0), topk_ratio=0.0,
    tail=True, block_len=None, token_aug=0, q_offset=0,
):  # fmt: skip
    def blocks(count):
        rows = torch.arange(count).split(64)
        return rows if block_len is None else [r[: max(1, n)] for r, n in zip(rows, block_len, strict=True)]

    q_rows, k_rows = blocks(len(q)), blocks(len(k))
    seen = [rows[bias[rows] > -math.inf] for rows in k_rows]
    means = torch.stack([k[rows].mean(0) for rows in k_rows])
    mu, variance = means.mean(0), means.var(0, correction=0)
    centroids = torch.stack([q[rows].mean(0) for rows in q_rows])
    p, k = scale * centroids @ (means - mu).T, k - mu
    ranked = [j for j in range(len(k_rows)) if not sink_blocks[0] <= j < sink_blocks[1]]

    def is_exact(i, j):
        if topk_ratio:
            count = max(0, min(len(ranked) - 1, max(1, round(topk_ratio * len(ranked)))))
            routed = count and p[i, j] >= p[i, ranked].sort(descending=True).values[count - 1]
        else:
            spread = (scale / math.log(2)) ** 2 * (centroids[i] ** 2 * variance).sum()
            routed = p[i, j] / math.log(2) > tau * (spread + 1e-6).sqrt()
        near = j == i if ordered else i + q_offset // 64 - 1 <= j <= i + math.ceil(q_offset / 64) + 1
        return (
            routed or near or j not in ranked or sink_q[0] <= i < sink_q[1] or len(seen[j]) < len(k_rows[j])
        )

    out, lse = torch.zeros_like(q), torch.zeros_like(q[:, 0])
    for i, rows in enumerate(q_rows):
        pooled = [j for j in range(len(k_rows)) if not is_exact(i, j)]
        keys = torch.cat([seen[j] for j in range(len(k_rows)) if j not in pooled])
        scores, values = [], []
        partner = min(i ^ 1, len(q_rows) - 1)
        if token_aug and (both := [j for j in pooled if not is_exact(partner, j)]):
            pooled = [j for j in pooled if j not in both]
            others = torch.cat([k_rows[j] for j in both])
            z = scale * k[others] @ (centroids[i] + centroids[partner]) / 2 + bias[others]
            chosen = _admitted(z / math.log(2), p[[i, partner]][:, both].max() / math.log(2) - 8, token_aug)
            keys = torch.cat([keys, others[chosen]])
            if tail:
                scores, values = [z[~chosen].expand(len(rows), -1)], [v[others[~chosen]]]
        scores.append(scale * q[rows] @ k[keys].T + bias[keys])
        values.append(v[keys])
        for j in pooled if tail else []:
            own = k_rows[j]
            if ordered:
                along = scale * k[own] @ q.mean(0)
                key = along.softmax(0) @ k[own]
                scores.append((scale * (q[rows] - q.mean(0)) @ key + along.logsumexp(0))[:, None])
                values.append(along.softmax(0)[None] @ v[own])
            else:
                scores.append((p[i, j] + math.log(len(own))).expand(len(rows), 1))
                values.append(v[own].mean(0, keepdim=True))
        scores = torch.cat(scores, 1)
        out[rows] = scores.softmax(1) @ torch.cat(values)
        lse[rows] = scores.logsumexp(1) + scale * q[rows] @ mu
        if gate is not None:
            open_blocks = [j for j in range(len(k_rows)) if len(seen[j])]
            out[rows] += gate[rows] * (
                p[i, open_blocks].softmax(0) @ torch.stack([v[seen[j]].mean(0) for j in open_blocks])
            )
    return out, lse


def sparse(q, k, v, scale=None, key_bias=None, coarse_gate=None, order=None, **options):
    """Sol-Attn's (out, lse), from (B, T, H, D). Dead rows are zero."""
    batch, rows, heads, channels = q.shape
    bias = torch.zeros(k.shape[1]) if key_bias is None else additive(key_bias)
    bias = bias.reshape(-1, k.shape[1]).expand(batch, -1)
    out, lse = torch.zeros(q.shape, dtype=torch.float64), torch.zeros(batch, heads, rows, dtype=torch.float64)
    for b in range(batch):
        for h in range(heads):
            at = slice(None) if order is None else order[b, h].long()
            gate = None if coarse_gate is None else coarse_gate[b, :, h].double()
            out[b, at, h], lse[b, h, at] = _head(
                *(x[b, at, h].double() for x in (q, k, v)),
                *(bias[b], gate, order is not None, channels**-0.5 if scale is None else scale),
                **options,
            )
    return out, lse


def live(rows, block_len):
    index = torch.arange(rows)
    return index >= 0 if block_len is None else index % 64 < block_len.clamp_min(1)[index // 64]


def normed_and_rotated(chunks, t, h, rope_freqs, weights, eps=1e-6, split_half=True):
    """The q, k and v that `sol_attn_chunked` attends with."""
    q, k, v = torch.cat(list(chunks)).view(1, t, 3, h, -1).unbind(2)
    f = rope_freqs.double().view(t, 1, -1, 2, 2)
    pair = torch.arange(f.shape[2])
    pairs = torch.stack([pair, pair + len(pair)] if split_half else [2 * pair, 2 * pair + 1], 1)

    def rotate(x, weight):
        x = x.double()
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
        x[..., pairs] = (f @ x[..., pairs, None])[..., 0]
        return x.to(v.dtype)

    return rotate(q, weights[0]), rotate(k, weights[1]), v
