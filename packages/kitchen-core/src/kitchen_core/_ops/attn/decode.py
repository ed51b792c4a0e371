"""Attention of a language model's newest tokens to its cache, whose length stays on the device."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.attn.exact_reference import attend_in_pieces
from kitchen_core._ops.common import draws, forms

# A row's mask is an int32.
_MOST_STEPS = 32


def _check_heads(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    checks.tensor(op, "k", k, (q.dtype,), ndim=4, device=q.device)
    batch, heads, _, channels = q.shape
    if (k.shape[0], k.shape[3]) != (batch, channels) or not channels or not k.shape[1] or heads % k.shape[1]:
        allowed = (
            f"of q's batch size {batch} and head size {channels} > 0, with heads that divide its {heads}"
        )
        checks.refuse(
            op, "k", f"of batch size {k.shape[0]}, with {k.shape[1]} heads of {k.shape[3]}", allowed
        )
    checks.tensor(op, "v", v, (q.dtype,), shape=k.shape, device=q.device)


def _check(op: str, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, _causal: bool) -> None:
    _check_heads(op, q, k, v)
    checks.tensor(op, "kv_lengths", lengths, (torch.int32,), shape=q.shape[:1], device=q.device)


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, steps, channels = q.shape
    return q.new_empty((batch, steps, heads * channels)), q.new_empty(
        (batch, heads, steps), dtype=torch.float32
    )


def _reference(
    outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, causal: bool
) -> None:
    (out, lse), (_, heads, steps, channels), capacity = outputs, q.shape, k.shape[2]
    if not capacity:
        out.zero_(), lse.fill_(-math.inf)
        return
    later = torch.arange(steps - 1, -1, -1, device=q.device) * causal
    seen = lengths.clamp(0, capacity).view(-1, 1, 1, 1) - later[:, None]
    mask = torch.arange(capacity, device=q.device) < seen
    attend_in_pieces(
        out.unflatten(2, (heads, channels)).transpose(1, 2), lse, q, k, v, channels**-0.5, mask, False
    )


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, channels, tolerance in [
        (torch.float16, 64, 1e-4),
        (torch.bfloat16, 128, 1e-3),
        (torch.bfloat16, 256, 1e-3),
    ]:
        q, (k, v) = (
            draws.normal(generator, 1, 2, 3, channels),
            draws.normal(generator, 2, 1, 1, 130, channels),
        )
        tensors = q.to(dtype), k.to(dtype), v.to(dtype), torch.tensor([101], dtype=torch.int32)
        yield Sample(f"{dtype}, D = {channels}", (*tensors, True), tolerance)


DECODE_ATTENTION = Op(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor kv_lengths, bool causal) -> (Tensor, Tensor)",
    "kitchen-attn",
    _check,
    _outputs,
    _reference,
    _samples,
)


def _grouped(*args: Any) -> tuple[Tensor, Tensor]:
    _check("flash_attention_decode_gqa", *args)
    return DECODE_ATTENTION.prechecked(*args)


@public(DECODE_ATTENTION)
def flash_attention_decode_gqa(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, return_lse: bool = False, causal: bool = True
) -> Any:
    """q (B, H, S, D) against the first `kv_lengths[b]` slots of k and v (B, Hk, capacity, D): (B, S, H * D).

    If `causal`, the rows are the last S of those slots. `return_lse` adds the fp32 (B, H, S) log-sum-exp.
    """
    out, lse = replayed(_grouped, q, k, v, kv_lengths, bool(causal))
    return (out, lse) if return_lse else out


def _one_step(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    name = "flash_attention_decode"
    for argument, tensor in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, argument, tensor, FLOATS, ndim=4)
    checks.tensor(name, "q", q, FLOATS, shape=(q.shape[0], 1, *q.shape[2:]))
    checks.tensor(name, "v", v, FLOATS, shape=k.shape)
    args = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), lengths, False
    _check(name, *args)
    return DECODE_ATTENTION.prechecked(*args)[0].view(q.shape)


@public(DECODE_ATTENTION)
def flash_attention_decode(q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor) -> Tensor:
    """q (B, 1, H, D) against the first `kv_lengths[b]` slots of k and v (B, capacity, Hk, D)."""
    return replayed(_one_step, q, k, v, kv_lengths)


def _merge(
    op: str, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, merged: Tensor
) -> Tensor:
    _check_heads(op, q, k, v)
    (batch, heads, steps, channels), device = q.shape, q.device
    checks.tensor(op, "k", k, FLOATS, shape=(batch, k.shape[1], steps, channels))
    checks.tensor(op, "lse", lse, FLOATS, shape=(batch, heads, steps), device=device)
    for argument, tensor in (("out", out), ("merged", merged)):
        checks.tensor(op, argument, tensor, FLOATS, shape=(batch, steps, heads * channels), device=device)
    rows = torch.arange(steps, device=device)
    if op.endswith("step_merge"):
        visible = rows <= rows[:, None]
    else:
        checks.tensor(op, "mask", mask, (torch.int32,), shape=(steps,), device=device)
        if steps > _MOST_STEPS:
            checks.refuse(op, "q", f"of shape {tuple(q.shape)}", f"of at most {_MOST_STEPS} rows")
        visible = (mask[:, None] >> rows & 1).bool()
    own, own_lse = torch.empty_like(q, dtype=torch.float32), torch.empty_like(lse, dtype=torch.float32)
    if q.numel():
        with torch.no_grad(), forms.no_autocast(device):
            attend_in_pieces(own, own_lse, q, k, v, channels**-0.5, visible, False)
    shares = torch.stack((lse.float(), own_lse)).clamp_min(torch.finfo(torch.float32).min).softmax(0)
    of_cache, of_own = shares.transpose(2, 3)[..., None]
    cache = out.unflatten(2, (heads, channels))
    return merged.copy_((cache * of_cache + own.transpose(1, 2) * of_own).flatten(2))


@public(None)
def flash_attention_decode_tree_merge(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, merged: Tensor
) -> Tensor:
    """Add the rows' own k and v (B, Hk, S, D) to a result for the cache alone, in `merged`.

    Bit t of the int32 `mask[j]` says that row j sees row t. It is plain PyTorch.
    """
    return _merge("flash_attention_decode_tree_merge", out, lse, q, k, v, mask, merged)


@public(None)
def flash_attention_decode_step_merge(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor
) -> Tensor:
    """`flash_attention_decode_tree_merge` where each row sees itself and those before it."""
    return _merge("flash_attention_decode_step_merge", out, lse, q, k, v, None, merged)
