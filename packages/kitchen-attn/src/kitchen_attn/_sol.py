"""Runs the kernels of Sol-Attn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _launch, _views
from kitchen_core._ops.attn.attention_plan import MAX_HEAD_DIM, SOL_DIMS, Sizes, padded_dim, sol_plan
from kitchen_core._ops.attn.key_order import BLOCK, sol_key_order
from kitchen_core._ops.attn.sol_reference import Options
from kitchen_core._sdk import Gpu, Kernel, ceil_div


def attend_prepared(
    gpu: Gpu,
    sizes: Sizes,
    workspace: _launch.Workspace,
    options: Options,
    out: Tensor,
    *,
    drifts: bool,
    lse: Tensor | None = None,
    order: Tensor | None = None,
    sources: Sequence[_views.View | None] = (None,) * 3,
    rows: int = 0,
) -> None:
    """`drifts` says that the keys were centred on something other than the mean of their blocks."""
    top_count = options.top_count(ceil_div(sizes.keys, BLOCK)) if options.topk_ratio else -1
    routing = (options.tau, top_count, *options.band(order is not None), options.sinks, options.tail)
    gate = None if options.coarse_gate is None else _views.view(options.coarse_gate, 1)
    blocks = sizes.batch * sizes.heads * ceil_div(sizes.rows, BLOCK)
    coarse = None if gate is None else out.new_empty(blocks, sizes.dim, dtype=torch.float32)
    wide = _views.writable(out)
    tokens = sol_plan(sizes, options.token_aug).tokens
    gpu.launch(
        "attend_sparsely", sizes, workspace, routing, tokens, sources, order,
        gate, coarse, _views.view(wide, 1), lse, drifts, _launch.overrides(rows),
    )  # fmt: skip
    if wide is not out:
        out.copy_(wide[..., : sizes.channels])


def attend(
    gpu: Gpu,
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    order: Tensor | None,
    **variant: int,
) -> None:
    batch, rows, heads, channels = q.shape
    sizes = Sizes(batch, heads, rows, heads, k.shape[1], channels, padded_dim(channels, SOL_DIMS))
    workspace = _launch.workspace(sol_plan(sizes, options.token_aug), q)
    sources = [_views.view(x, 1) for x in (q, k, v)]
    block_len = None if options.block_len is None else options.block_len.contiguous()
    # Masked keys count in the routing statistics, but must not pull the centre away from the others.
    drifts = options.key_bias is not None
    _launch.prepare(
        gpu, sizes, workspace, sources, options.scale,
        key_mask=options.key_bias, block_len=block_len, order=order, shifts=lse, drifts=drifts,
    )  # fmt: skip
    attend_prepared(
        gpu, sizes, workspace, options, out, drifts=drifts, lse=lse, order=order, sources=sources, **variant
    )


def _run(
    gpu: Gpu, outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any, **variant: int
) -> None:
    *options, key_order_from, return_lse = rest
    order = None if key_order_from is None else sol_key_order(q, k, key_order_from)
    attend(gpu, outputs[0], outputs[1] if return_lse else None, q, k, v, Options(*options), order, **variant)


def declines(_gpu: Gpu, q: Tensor, *_: Any) -> str | None:
    channels = q.shape[3]
    return f"the head size is {channels}, above {MAX_HEAD_DIM}" if channels > MAX_HEAD_DIM else None


def variants(gpu: Gpu) -> list[dict[str, int]]:
    """The portable loop, where it is not the default."""
    return [{"rows": BLOCK}] if gpu.hopper else []


KERNELS = [Kernel(op="sol_attn", family="sol_attn", run=_run, declines=declines, variants=variants)]
