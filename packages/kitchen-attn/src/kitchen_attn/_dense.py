"""Runs the kernels of dense INT8 attention."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _launch, _views
from kitchen_core._ops.attn.attention_plan import DENSE_DIMS, SLOTS, Sizes, dense_plan, padded_dim
from kitchen_core._ops.attn.int8_attention_reference import Operands
from kitchen_core._ops.attn.masks import by_row, key_masks, rows_of_passes
from kitchen_core._sdk import Gpu, Kernel

_NO_SLOTS = (-1,) * len(SLOTS)


def _sizes(q_shape: Sequence[int], key_heads: int, keys: int) -> Sizes:
    batch, heads, rows, channels = q_shape
    return Sizes(batch, heads, rows, key_heads, keys, channels, padded_dim(channels, DENSE_DIMS))


def _attend(
    gpu: Gpu,
    sizes: Sizes,
    outputs: tuple[Tensor, Tensor | None],
    mask: Tensor | None,
    passes: Iterable[tuple[Any, Tensor | None, Tensor | None]],
    rows: int = 0,
    hopper_tiles: int = 0,
) -> None:
    """Each pass is its workspace, its rows' shifts, and the rows that it stores."""
    out, lse = outputs
    wide = _views.writable(out)
    mask_view, out_view = _views.full_mask(mask, sizes.keys), _views.view(wide, 2)
    for workspace, shifts, only_rows in passes:
        gpu.launch(
            "attend_densely", sizes, workspace, mask_view, _views.row_mask(only_rows), out_view, shifts, lse,
            _launch.overrides(rows), hopper_tiles,
        )  # fmt: skip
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
    _like_q: bool,
    **variant: int,
) -> None:
    sizes = _sizes(q.shape, *k.shape[1:3])
    workspace = _launch.workspace(dense_plan(sizes, True), q)
    lse = outputs[1] if return_lse else None
    sources = [_views.view(x, 2) for x in (q, k, v)]

    def passes() -> Iterator[tuple[Any, Tensor | None, Tensor | None]]:
        """They take turns in the workspace. The first one's shifts wait where its log-sum-exp will be."""
        for key_mask, only_rows in key_masks(mask, sizes.keys):
            shifts = lse if lse is None or only_rows is None else torch.empty_like(lse)
            _launch.prepare(gpu, sizes, workspace, sources, scale, key_mask=key_mask, shifts=shifts)
            yield workspace, shifts, only_rows

    _attend(gpu, sizes, (outputs[0], lse), by_row(mask), passes(), **variant)


def _run_prequantize(
    gpu: Gpu, outputs: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None
) -> None:
    sizes = _sizes(q.shape, *k.shape[1:3])
    sources = [_views.view(x, 2) for x in (q, k, v)]
    for own, (key_mask, _) in zip(
        Operands(*outputs).passes(len(q)), key_masks(mask, sizes.keys), strict=True
    ):
        workspace = _launch.workspace(dense_plan(sizes, False), q, own[:-1])
        _launch.prepare(gpu, sizes, workspace, sources, scale, key_mask=key_mask, shifts=own.score_shift)


def _run_from_prequantized(gpu: Gpu, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    *tensors, mask, keys, _, _, return_lse = args
    operands, (out, lse) = Operands(*map(_views.packed, tensors)), outputs
    sizes = _sizes(out.shape, operands.k.shape[1], keys)
    passes = [
        ((None, _NO_SLOTS, own[:-1]), own.score_shift, only_rows)
        for own, only_rows in zip(operands.passes(len(out)), rows_of_passes(mask), strict=True)
    ]
    _attend(gpu, sizes, (out, lse if return_lse else None), mask, passes)


def _variants(gpu: Gpu) -> list[dict[str, int]]:
    """What long sequences get. On Hopper, tiny ones reach neither height of the portable loop."""
    return [{"rows": 128}, *([{"rows": 64}, {"hopper_tiles": 2}] if gpu.hopper else [])]


KERNELS = [
    Kernel(op="int8_attention", family="int8_attention", run=_run, variants=_variants, replayable=True),
    Kernel(op="prequantize_int8_attention", family="int8_attention", run=_run_prequantize),
    Kernel(op="int8_attention_from_prequantized", family="int8_attention", run=_run_from_prequantized),
]
