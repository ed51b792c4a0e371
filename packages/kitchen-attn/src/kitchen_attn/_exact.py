"""Runs the kernels of exact attention."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _views
from kitchen_core._ops.attn.exact_fused import torch_has_a_kernel
from kitchen_core._sdk import Gpu, Kernel, scratch

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}

# For tests: the most blocks in a launch, or 0 to choose.
most_blocks = 0


def _seen(q: Tensor, k: Tensor, is_causal: bool) -> int:
    """How many keys the last query may see."""
    return min(q.shape[2], k.shape[2]) if is_causal else k.shape[2]


def _run(
    gpu: Gpu,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    is_causal: bool,
    return_lse: bool,
) -> None:
    out, lse = outputs
    batch, heads, rows, channels = q.shape
    key_heads, keys = k.shape[1], _seen(q, k, is_causal)
    packed_bytes = batch * key_heads * gpu.launchers.exact_packed_bytes(keys, channels)
    mask_keys = 0 if mask is None else k.shape[2]
    if mask is not None and (mask.shape[3] == 1 or mask.stride(3) == 0):
        # Spelt out for every key, it would take memory quadratic in the length.
        mask, mask_keys = mask[..., :1], 4
    wide = _views.writable(out)
    gpu.launch(
        "attend_exactly",
        element=ELEMENTS[q.dtype],
        q=_views.view(q, 2),
        k=_views.view(k, 2),
        v=_views.view(v, 2),
        out=_views.view(wide, 2),
        mask=_views.full_mask(mask, mask_keys),
        mask_keys=mask_keys,
        lse=lse if return_lse else None,
        workspace=scratch(q, 2 * packed_bytes),
        batch=batch,
        heads=heads,
        rows=rows,
        key_heads=key_heads,
        key_rows=keys,
        channels=channels,
        scale=scale,
        causal=is_causal,
        most_blocks=most_blocks,
    )
    if wide is not out:
        out.copy_(wide[..., :channels])


@cache
def most_keys(gpu: Gpu, dtype: torch.dtype, channels: int) -> int:
    return gpu.launchers.exact_most_keys(gpu.plugin.index["families"][gpu.isa], ELEMENTS[dtype], channels)


def _declines(
    gpu: Gpu, q: Tensor, k: Tensor, _v: Tensor, _scale: float, _mask: Any, is_causal: bool, _lse: bool
) -> str | None:
    if q.dtype not in ELEMENTS:
        return "the kernel takes fp16 and bf16, not fp32"
    most = most_keys(gpu, q.dtype, q.shape[3])
    if _seen(q, k, is_causal) > most:
        return (
            f"with more than {most} keys of this width and dtype, one launch would take too long on this GPU"
        )
    return None


KERNELS = [
    Kernel(
        op="attention",
        family="attention",
        run=_run,
        declines=_declines,
        torch_is_faster=lambda _gpu, *args: torch_has_a_kernel(*args),
        needs=("f16", "bf16"),
        replayable=True,
    )
]
