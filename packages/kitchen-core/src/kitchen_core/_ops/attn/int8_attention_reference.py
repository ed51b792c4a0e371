"""Dense INT8 attention in PyTorch: the kernels' quantized operands, and fp32 from there on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kitchen_core._ops.attn import attention_tiles as tiles
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.sol_reference import LOG2_E, log2_bias, softmax_average
from kitchen_core._ops.common.chunks import chunks


class Operands(NamedTuple):
    """The quantized tiles, in the order of the kernels' slots, and what centring took from each row."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    key_bias: Tensor
    score_shift: Tensor


def split_mask(mask: Tensor | None, keys: int) -> tuple[Tensor | None, Tensor | None]:
    """A 4-D mask as a (B or 1, keys) part, and what is left where it depends on the head or the row."""
    if mask is None:
        return None, None
    if is_per_key(mask):
        return mask[:, 0, 0].expand(-1, keys), None
    # Keys that no row sees are padding: whatever they hold must not reach the scales.
    seen = mask.any((1, 2)) if mask.dtype == torch.bool else mask.amax((1, 2)) != -math.inf
    return seen.expand(-1, keys), mask


def is_per_key(mask: Tensor) -> bool:
    return mask.shape[1] == 1 and mask.shape[2] == 1


def quantize(
    outputs: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None
) -> None:
    out = Operands(*outputs)
    (batch, heads, rows, channels), (_, key_heads, keys, _) = q.shape, k.shape
    group, dim = heads // key_heads, out.q.shape[3]
    key_mask, _ = split_mask(mask, keys)
    out.key_bias.fill_(-math.inf)
    out.key_bias[:, :keys] = 0 if key_mask is None else log2_bias(key_mask)

    def padded(x: Tensor) -> Tensor:
        return pad(x.float(), (0, dim - channels, 0, -x.shape[1] % BLOCK)).contiguous()

    for item in range(batch):
        weighed = out.key_bias[item] != -math.inf
        for some in chunks(key_heads, 4 * dim * max(keys, group * rows)):
            at, q_at = (item, some), (item, slice(some.start * group, some.stop * group))
            live = padded(k[at]).masked_fill(~weighed[:, None], 0)
            centre = live.sum(1, keepdim=True) / weighed.sum().clamp_min(1)
            centred = (live - centre).masked_fill(~weighed[:, None], 0)
            out.k[at], out.k_scale[at] = tiles.pack_keys(centred, out.key_bias[item])
            out.v[at], out.v_scale[at] = tiles.pack_values(padded(v[at]), weighed)
            queries = padded(q[q_at])
            out.q[q_at], out.q_scale[q_at] = tiles.pack_queries(queries, scale * LOG2_E)
            shift = queries @ centre.repeat_interleave(group, 0).mT
            out.score_shift[q_at] = shift[:, :rows, 0] * (scale * LOG2_E)


def attend(outputs: tuple[Tensor, Tensor], operands: Operands, mask: Tensor | None, keys: int) -> None:
    out, lse = outputs
    batch, heads, rows, channels = out.shape
    key_heads, dim = operands.k.shape[1], operands.k.shape[3]
    group = heads // key_heads
    for item in range(batch):
        for some in chunks(key_heads, group * max(keys, rows) * max(4 * dim, min(keys, rows))):
            at, q_at = (item, some), (item, slice(some.start * group, some.stop * group))
            q = tiles.unpack_queries(operands.q[q_at], operands.q_scale[q_at])
            k = tiles.unpack_keys(operands.k[at], operands.k_scale[at])[:, None, :keys]
            v = tiles.unpack_values(operands.v[at], operands.v_scale[at])[:, None, :keys, :channels]
            for part in chunks(rows, len(q) * keys):
                scores = q[:, part].unflatten(0, (-1, group)) @ k.mT + operands.key_bias[item, :keys]
                if mask is not None:
                    bias = log2_bias(mask.expand(batch, heads, rows, keys)[q_at][:, part])
                    scores += bias.unflatten(0, (-1, group))
                values, weight = (x.flatten(0, 1) for x in softmax_average((scores, v)))
                out[q_at][:, part] = values
                if lse.numel():
                    lse[q_at][:, part] = (weight + operands.score_shift[q_at][:, part]) / LOG2_E
