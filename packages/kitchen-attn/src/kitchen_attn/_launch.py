"""What dense and sparse attention share on the host: the workspace, and the kernels that fill it."""

from collections.abc import Sequence

from torch import Tensor

from kitchen_attn import _views
from kitchen_core._ops.attn.attention_plan import Plan, Sizes
from kitchen_core._ops.attn.masks import LOG2_E
from kitchen_core._sdk import Gpu, scratch

# For tests and benchmarks: `Overrides` in int8/plan.h.
block_rows = 0
most_blocks = 0

# `Step` in int8/launch.h.
SURVEY, SUMMARIZE, MEASURE, PACK_ALL, PACK_CHUNK, PACK_REST = 1, 2, 4, 8, 16, 32

# The buffer, each slot's offset in it, and tensors that stand in for the first slots.
Workspace = tuple[Tensor, tuple[int, ...], Sequence[Tensor]]


def overrides(rows: int) -> tuple[int, int]:
    return rows or block_rows, most_blocks


def workspace(plan: Plan, like: Tensor, own: Sequence[Tensor] = ()) -> Workspace:
    return scratch(like, plan.total), plan.offsets, own


def prepare(
    gpu: Gpu,
    sizes: Sizes,
    slots: Workspace,
    sources: Sequence[_views.View | None],
    scale: float,
    *,
    steps: int = SURVEY | SUMMARIZE | MEASURE | PACK_ALL,
    tiles: tuple[int, int] | None = None,
    key_mask: Tensor | None = None,
    block_len: Tensor | None = None,
    order: Tensor | None = None,
    shifts: Tensor | None = None,
    drifts: bool = False,
    carried: Sequence[Tensor | None] = (None,) * 3,
    stash: _views.View | None = None,
) -> None:
    """Summarize and quantize q, k and v. `prepare` in int8/launch.h describes the arguments."""
    gpu.launch(
        "prepare", sizes, slots, steps, sources, tiles, _views.key_mask(key_mask), block_len, order,
        scale * LOG2_E, shifts, drifts, carried, stash,
    )  # fmt: skip
