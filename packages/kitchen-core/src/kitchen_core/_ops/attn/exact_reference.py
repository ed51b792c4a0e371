"""Exact attention in PyTorch: its fused kernels where they keep our rules, and else fp32 in pieces."""

import math

import torch
from torch import Tensor
from torch.backends import cuda

from kitchen_core._ops.common.chunks import chunks

_LOWEST = torch.finfo(torch.float32).min


def torch_has_a_kernel(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool, return_lse: bool
) -> bool:
    """Whether one of PyTorch's fused kernels for NVIDIA does the whole op.

    They give no log-sum-exp, let a masked NaN through, and take a row's maximum before they scale it.
    """
    if not q.is_cuda or torch.version.hip or mask is not None or return_lse or scale <= 0:
        return False
    if q.dtype == torch.float32 or q.shape[3] > 256:
        return False
    for x in (q, k, v):
        strides = x.stride()
        if (strides[0] | strides[1] | strides[2]) % 8 or x.data_ptr() % 16:
            return False
    call = cuda.SDPAParams(q, k, v, None, 0.0, is_causal, q.shape[1] != k.shape[1])
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def reference(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    is_causal: bool,
    return_lse: bool,
) -> None:
    if torch_has_a_kernel(q, k, v, scale, mask, is_causal, return_lse):
        # Not through torch.nn.functional, whose function a caller may have replaced with ours.
        result = torch.ops.aten.scaled_dot_product_attention.default(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        _adopt(outputs[0], result)
    else:
        _in_pieces(*outputs, q, k, v, scale, mask, is_causal)


def _adopt(out: Tensor, result: Tensor) -> None:
    """Take over the result's memory if it is laid out alike: a copy can cost half of a cross-attention."""
    strides = out.stride()
    if all(a == b or n == 1 for a, b, n in zip(strides, result.stride(), out.shape, strict=True)):
        out.set_(result.untyped_storage(), result.storage_offset(), out.shape, strides)
    else:
        out.copy_(result)


def _widened(x: Tensor) -> Tensor:
    """In fp32, with NaN for an infinity, whose score of -inf would otherwise pass for a mask."""
    return x.float().contiguous().nan_to_num(math.nan, math.nan, math.nan)


def _in_pieces(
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
