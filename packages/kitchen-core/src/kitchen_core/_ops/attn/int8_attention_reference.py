"""Dense INT8 attention in PyTorch: the kernels' quantized operands, and fp32 from there on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kitchen_core._ops.attn import attention_tiles as tiles
from kitchen_core._ops.attn.attention_survey import MOST_APART, survey
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.masks import LOG2_E, key_masks, log2_bias, mask_far_keys, rows_of_passes
from kitchen_core._ops.attn.sol_reference import softmax_average
from kitchen_core._ops.common.chunks import chunks


class Operands(NamedTuple):
    """The kernels' first slots, in order, and what centring took from each row.

    The first axis is the batch, once for each pass.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    key_bias: Tensor
    v_sums: Tensor
    apart_keys: Tensor
    apart_scale: Tensor
    apart_k: Tensor
    apart_v: Tensor
    score_shift: Tensor

    def passes(self, batch: int) -> list["Operands"]:
        if len(self.q) == batch:
            return [self]
        return [Operands(*parts) for parts in zip(*(tensor.split(batch) for tensor in self), strict=True)]


def quantize(
    outputs: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None
) -> None:
    keys = k.shape[2]
    for out, (key_mask, _) in zip(Operands(*outputs).passes(len(q)), key_masks(mask, keys), strict=True):
        out.key_bias.fill_(-math.inf)
        out.key_bias[:, :keys] = 0 if key_mask is None else log2_bias(key_mask)
        mask_far_keys(out.key_bias)
        for item in range(len(q)):
            _quantize_item(
                Operands(*(tensor[item] for tensor in out)), q[item], k[item], v[item], scale * LOG2_E
            )


def _quantize_item(out: Operands, q: Tensor, k: Tensor, v: Tensor, score_scale: float) -> None:
    (heads, rows, channels), (key_heads, keys, _) = q.shape, k.shape
    group, dim = heads // key_heads, out.q.shape[2]
    weighed = out.key_bias != -math.inf

    def padded(x: Tensor) -> Tensor:
        return pad(x.float(), (0, dim - channels, 0, -x.shape[1] % BLOCK)).contiguous()

    for at in chunks(key_heads, 4 * dim * max(keys, group * rows)):
        q_at = slice(at.start * group, at.stop * group)
        queries, values = padded(q[q_at]).unflatten(0, (-1, group)), padded(v[at])
        live = padded(k[at]).masked_fill(~weighed[:, None], 0)
        balance, apart = survey(queries[:, :, :rows], live, values, out.key_bias, score_scale)
        centre = live.sum(1, keepdim=True) / weighed.sum().clamp_min(1)
        centred = (live - centre) * balance

        used, listed = (x[:, :MOST_APART] for x in apart.byte().sort(descending=True, stable=True))
        apart_k, apart_v = (
            x.take_along_dim(listed[..., None], 1).masked_fill(used[..., None] == 0, 0)
            for x in (centred, values)
        )
        out.apart_keys[at], out.apart_v[at] = (listed + 1) * used, apart_v
        out.apart_k[at], out.apart_scale[at] = tiles.pack_apart_keys(apart_k)

        counted = weighed & ~apart
        centred.masked_fill_(~counted[..., None], 0)
        out.k[at], out.k_scale[at] = tiles.pack_keys(centred, apart | (out.key_bias != 0))
        out.v[at], out.v_scale[at], out.v_sums[at] = tiles.pack_values(values, counted)
        out.q[q_at], out.q_scale[q_at] = tiles.pack_queries(
            (queries / balance[:, None]).flatten(0, 1), score_scale
        )
        out.score_shift[q_at] = (queries @ centre[:, None].mT).flatten(0, 1)[:, :rows, 0] * score_scale


def _keys_and_values(operands: Operands, at: tuple[int, slice]) -> tuple[Tensor, Tensor]:
    """With the keys that are set apart back in their places."""
    k = tiles.unpack_keys(operands.k[at], operands.k_scale[at])
    v = tiles.unpack_values(operands.v[at], operands.v_scale[at])
    listed = operands.apart_keys[at].long() - 1
    # Unused entries go to a spare last row.
    places = torch.where(listed < 0, k.shape[1], listed)[..., None].expand(-1, -1, k.shape[2])
    k = pad(k, (0, 0, 0, 1)).scatter_(
        1, places, tiles.unpack_apart_keys(operands.apart_k[at], operands.apart_scale[at])
    )
    return k, pad(v, (0, 0, 0, 1)).scatter_(1, places, operands.apart_v[at].float())


def attend(outputs: tuple[Tensor, Tensor], operands: Operands, mask: Tensor | None, keys: int) -> None:
    for own, only_rows in zip(operands.passes(len(outputs[0])), rows_of_passes(mask), strict=True):
        _attend_once(outputs, own, mask, only_rows, keys)


def _attend_once(
    outputs: tuple[Tensor, Tensor],
    operands: Operands,
    mask: Tensor | None,
    only_rows: Tensor | None,
    keys: int,
) -> None:
    out, lse = outputs
    batch, heads, rows, channels = out.shape
    key_heads, dim = operands.k.shape[1], operands.k.shape[3]
    group = heads // key_heads
    for item in range(batch):
        for some in chunks(key_heads, group * max(keys, rows) * max(4 * dim, min(keys, rows))):
            q_at = (item, slice(some.start * group, some.stop * group))
            q = tiles.unpack_queries(operands.q[q_at], operands.q_scale[q_at])
            k, v = (x[:, None, :keys] for x in _keys_and_values(operands, (item, some)))
            for part in chunks(rows, len(q) * keys):
                at = (*q_at, part)
                scores = q[:, part].unflatten(0, (-1, group)) @ k.mT + operands.key_bias[item, :keys]
                if mask is not None:
                    scores += log2_bias(mask.expand(batch, heads, rows, keys)[at]).unflatten(0, (-1, group))
                values, weight = (x.flatten(0, 1) for x in softmax_average((scores, v[..., :channels])))
                results = [
                    (out, values),
                    (lse[..., None], (weight + operands.score_shift[at])[..., None] / LOG2_E),
                ]
                for whole, result in results[: 2 if lse.numel() else 1]:
                    wanted = None if only_rows is None else only_rows.expand(batch, heads, rows, 1)[at]
                    whole[at] = result if wanted is None else torch.where(wanted, result, whole[at])
