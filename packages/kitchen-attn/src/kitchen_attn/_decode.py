"""Runs the kernels of decode attention."""

from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _views
from kitchen_core._sdk import Gpu, Kernel, scratch

_WIDEST = 256
# Along two axes of a launch's grid.
_MOST_BLOCKS = 65535


def _run(
    gpu: Gpu, outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, causal: bool
) -> None:
    sizes = *q.shape[:3], *k.shape[1:]
    parts = gpu.launchers.decode_parts(sizes, gpu.device.multiprocessors)
    workspace = scratch(q, 4 * outputs[1].numel() * parts * (q.shape[3] + 2))
    views = (_views.view(x, 2) for x in (q, k, v))
    gpu.launch("decode", sizes, *views, lengths.contiguous(), causal, q.shape[3] ** -0.5, workspace, *outputs)


def _declines(_gpu: Gpu, q: Tensor, k: Tensor, *_: Any) -> str | None:
    if q.dtype == torch.float32 or q.shape[3] % 8 or q.shape[3] > _WIDEST:
        return f"the kernel takes fp16 and bf16, with heads of a multiple of 8 up to {_WIDEST}"
    if q.shape[:3].numel() > _MOST_BLOCKS or k.shape[2] >= 1 << 24:
        return f"the kernel takes up to {_MOST_BLOCKS} queries, and fewer than 2^24 slots"
    return None


KERNELS = [
    Kernel(op="decode_attention", family="decode_attention", run=_run, declines=_declines, replayable=True)
]
