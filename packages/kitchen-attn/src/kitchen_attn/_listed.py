"""Runs Sol-Attn's exact stage on a mask of blocks."""

import torch
from torch import Tensor

from kitchen_attn import _launch, _sol, _views
from kitchen_core._ops.attn.attention_plan import SLOTS, SOL_DIMS, Sizes, dense_plan, padded_dim
from kitchen_core._ops.attn.attention_survey import MOST_APART
from kitchen_core._sdk import BLOCK, Gpu, Kernel, chunks


def _apart_sets(keep: Tensor, workspace: _launch.Workspace) -> Tensor:
    """For each query block, a bit for each key that was set apart from a block which it keeps."""
    start = workspace[1][SLOTS.index("apart_keys")]
    keys = workspace[0][start : start + 4 * MOST_APART * len(keep)].view(torch.int32).view(-1, 1, MOST_APART)
    kept = keep.take_along_dim((keys - 1).clamp_min(0).long() // BLOCK, 2) & (keys > 0)
    return (kept.int() << torch.arange(MOST_APART, dtype=torch.int32, device=keep.device)).sum(
        2, dtype=torch.int32
    )


def _run(
    gpu: Gpu,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    block_len: Tensor,
    scale: float,
    rows: int = 0,
) -> None:
    batch, tokens, heads, channels = q.shape
    sizes = Sizes(batch, heads, tokens, heads, tokens, channels, padded_dim(channels, SOL_DIMS))
    workspace, keep = _launch.workspace(dense_plan(sizes, True), q), keep.flatten(0, 1)
    _launch.prepare(
        gpu, sizes, workspace, [_views.view(x, 1) for x in (q, k, v)], scale, block_len=block_len.contiguous()
    )
    lists = keep.new_empty(keep.shape, dtype=torch.int16)
    for some in chunks(len(keep), 8 * keep[0].numel()):
        lists[some] = (~keep[some]).byte().argsort(dim=2, stable=True)
    wide = _views.writable(out)
    routes = lists, keep.sum(2, dtype=torch.int32).contiguous(), _apart_sets(keep, workspace).contiguous()
    gpu.launch("attend_listed", sizes, workspace, *routes, _views.view(wide, 1), _launch.overrides(rows))
    if wide is not out:
        out.copy_(wide[..., :channels])


KERNELS = [
    Kernel(
        op="listed_attention", family="vsa2_attn", run=_run, declines=_sol.declines, variants=_sol.variants
    )
]
