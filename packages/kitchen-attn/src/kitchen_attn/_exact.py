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


def _fits_hopper(gpu: Gpu, q: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    return gpu.hopper and not 128 < q.shape[3] <= 256 and mask is None and not is_causal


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
    out, lse = _views.writable(outputs[0]), outputs[1] if return_lse else None
    if _fits_hopper(gpu, q, mask, is_causal):
        tensors = tuple(_views.view(x, 2) for x in (q, k, v, out))
        sizes = *q.shape[:3], *k.shape[1:]
        gpu.launch("attend_exactly_on_hopper", ELEMENTS[q.dtype], tensors, lse, sizes, scale, most_blocks)
    else:
        _pack_and_attend(gpu, out, lse, q, k, v, scale, mask, is_causal)
    if out is not outputs[0]:
        outputs[0].copy_(out[..., : q.shape[3]])


def _pack_and_attend(
    gpu: Gpu,
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    is_causal: bool,
) -> None:
    batch, heads, rows, channels = q.shape
    key_heads, keys = k.shape[1], _seen(q, k, is_causal)
    packed_bytes = batch * key_heads * gpu.launchers.exact_packed_bytes(keys, channels)
    mask_keys = 0 if mask is None else k.shape[2]
    if mask is not None and (mask.shape[3] == 1 or mask.stride(3) == 0):
        # Spelt out for every key, it would take memory quadratic in the length.
        mask, mask_keys = mask[..., :1], 4
    gpu.launch(
        "attend_exactly",
        element=ELEMENTS[q.dtype],
        q=_views.view(q, 2),
        k=_views.view(k, 2),
        v=_views.view(v, 2),
        out=_views.view(out, 2),
        mask=_views.full_mask(mask, mask_keys),
        mask_keys=mask_keys,
        lse=lse,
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


def _torch_is_faster(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool, lse: bool
) -> bool:
    # Hopper's loop multiplies a head's padding too.
    if (q.shape[3] <= 64 or q.shape[3] == 128) and _fits_hopper(gpu, q, mask, is_causal):
        return False
    return torch_has_a_kernel(q, k, v, scale, mask, is_causal, lse)


KERNELS = [
    Kernel(
        op="attention",
        family="attention",
        run=_run,
        declines=_declines,
        torch_is_faster=_torch_is_faster,
        needs=("f16", "bf16"),
        replayable=True,
    )
]
