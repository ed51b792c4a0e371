"""Runs the kernels of dense INT8 attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kitchen_attn import _launch, _views
from kitchen_core._ops.attn.attention_plan import DENSE_DIMS, SLOTS, Sizes, dense_plan, padded_dim
from kitchen_core._ops.attn.int8_attention_reference import split_mask
from kitchen_core._sdk import Gpu, Kernel

_NO_SLOTS = (-1,) * len(SLOTS)


def _sizes(q_shape: Sequence[int], key_heads: int, keys: int) -> Sizes:
    batch, heads, rows, channels = q_shape
    return Sizes(batch, heads, rows, key_heads, keys, channels, padded_dim(channels, DENSE_DIMS))


def _attend(
    gpu: Gpu,
    sizes: Sizes,
    workspace: Any,
    mask: Tensor | None,
    out: Tensor,
    shifts: Tensor | None,
    lse: Tensor | None,
) -> None:
    wide = _views.writable(out)
    mask_view, out_view = _views.full_mask(mask, sizes.keys), _views.view(wide, 2)
    gpu.launch(
        "attend_densely",
        sizes,
        workspace,
        mask_view,
        out_view,
        shifts,
        lse,
        _launch.overrides(),
    )
    if wide is not out:
        out.copy_(wide[..., : sizes.channels])


def _run(
    gpu: Gpu,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    return_lse: bool,
) -> None:
    sizes = _sizes(q.shape, *k.shape[1:3])
    workspace = _launch.workspace(dense_plan(sizes, True), q)
    key_mask, mask = split_mask(mask, sizes.keys)
    lse = outputs[1] if return_lse else None
    sources = [_views.view(x, 2) for x in (q, k, v)]
    _launch.prepare(gpu, sizes, workspace, sources, scale, key_mask=key_mask, shifts=lse)
    _attend(gpu, sizes, workspace, mask, outputs[0], lse, lse)


def _run_prequantize(
    gpu: Gpu, outputs: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None
) -> None:
    sizes = _sizes(q.shape, *k.shape[1:3])
    workspace = _launch.workspace(dense_plan(sizes, False), q, outputs[:-1])
    key_mask, _ = split_mask(mask, sizes.keys)
    sources = [_views.view(x, 2) for x in (q, k, v)]
    _launch.prepare(gpu, sizes, workspace, sources, scale, key_mask=key_mask, shifts=outputs[-1])


def _run_from_prequantized(gpu: Gpu, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    *operands, shifts = map(_views.packed, args[:8])
    mask, keys, _, _, return_lse = args[8:]
    out, lse = outputs
    sizes = _sizes(out.shape, operands[1].shape[1], keys)
    _attend(gpu, sizes, (None, _NO_SLOTS, operands), mask, out, shifts, lse if return_lse else None)


KERNELS = [
    Kernel(op="int8_attention", family="int8_attention", run=_run),
    Kernel(op="prequantize_int8_attention", family="int8_attention", run=_run_prequantize),
    Kernel(op="int8_attention_from_prequantized", family="int8_attention", run=_run_from_prequantized),
]
