"""The arguments that the dense attention ops share: q, k and v in (B, H, L, D), a scale and a mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS, dtype_name
from kitchen_core._base.problem import Described
from kitchen_core._ops.attn.sol_attn import MASK_DTYPES, default_scale

INPUTS = "Tensor q, Tensor k, Tensor v, float scale, Tensor? attn_mask"


def with_defaults(
    op: str, q: Tensor, scale: float | None, mask: Tensor | None
) -> tuple[float, Tensor | None]:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    if isinstance(mask, Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    return default_scale(scale, q.shape[3]), mask


def check_mask(op: str, mask: Tensor | None, scores: Sequence[int], device: torch.device) -> None:
    if mask is not None:
        checks.tensor(op, "attn_mask", mask, MASK_DTYPES, device=device)
        if mask.ndim != 4 or any(n != 1 and n != full for n, full in zip(mask.shape, scores, strict=True)):
            checks.refuse(
                op, "attn_mask", f"of shape {tuple(mask.shape)}", f"broadcastable to {tuple(scores)}"
            )


def check_inputs(
    widest: int, op: str, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, *_flags: bool
) -> None:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    dtypes, device = (q.dtype,), q.device
    checks.tensor(op, "k", k, dtypes, ndim=4, device=device)
    batch, heads, rows, channels = q.shape
    _, key_heads, keys, _ = shape = k.shape
    if not q.numel() or channels > widest:
        allowed = f"(B, H, L, D) with no empty axis and D at most {widest}"
        checks.refuse(op, "q", f"of shape {tuple(q.shape)}", allowed)
    if shape != (batch, key_heads, keys, channels) or not k.numel() or heads % key_heads:
        allowed = f"of shape ({batch}, Hkv, Lk, {channels}), with Hkv a divisor of {heads} and Lk at least 1"
        checks.refuse(op, "k", f"of shape {tuple(shape)}", allowed)
    checks.tensor(op, "v", v, dtypes, shape=shape, device=device)
    checks.finite(op, "scale", scale)
    check_mask(op, mask, (batch, heads, rows, keys), device)


def strides_like(q: Tensor) -> tuple[int, ...]:
    """Of a dense result whose heads lie side by side if q's do."""
    _, heads, rows, channels = q.shape
    if heads > 1 and q.stride(1) < q.stride(2):
        return rows * heads * channels, channels, heads * channels, 1
    return heads * rows * channels, rows * channels, channels, 1


def new_lse(like: Tensor, shape: Sequence[int], return_lse: bool) -> Tensor:
    """For a result of `shape`. An op always returns one, which is empty unless it was asked for."""
    return like.new_empty((shape[0], shape[1], shape[2] if return_lse else 0), dtype=torch.float32)


def problem(q: Tensor, k: Tensor, _v: Tensor, _scale: float, mask: Tensor | None, *flags: bool) -> Described:
    """Only plain attention is tuned."""
    batch, heads, rows, channels = q.shape
    if mask is not None or any(flags):
        return None
    return (channels, dtype_name(q.dtype)), (batch * heads, rows, k.shape[2])
