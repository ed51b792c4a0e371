"""Runs the kernel that norms, rotates and joins tokens."""

from typing import Any

from torch import Tensor

from kitchen_attn import _views
from kitchen_core._ops.attn.rope_tokens import streams_of
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel


def _rows(x: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    """Of shape (B or 1, L, width), or (L, width)."""
    if x is None:
        return None, 0, 0, 0
    if x.stride(-1) != 1 or any(step % 8 for step in x.stride()[:-1]) or x.data_ptr() % 16:
        x = _views.packed(x)
    return x, x.stride(0) if x.ndim == 3 and len(x) > 1 else 0, x.stride(-2), DTYPE_CODES[x.dtype]


def _run(gpu: Gpu, out: Tensor, *args: Any) -> None:
    head_dim, eps, split_half = args[-3:]
    for (x, weight, cos, sin), firsts in streams_of(args):
        widths = (0 if part is None else part.shape[-1] for part in (weight, cos))
        norm = (None, 0) if weight is None else (_views.packed(weight), DTYPE_CODES[weight.dtype])
        gpu.launch(
            "rope_tokens", _rows(x), _rows(out), _rows(cos), _rows(sin), firsts, *norm,
            len(x), (*x.shape[1:], head_dim, *widths), split_half, eps,
        )  # fmt: skip


KERNELS = [Kernel(op="rope_tokens", family="rope", run=_run, replayable=True)]
