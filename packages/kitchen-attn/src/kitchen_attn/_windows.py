"""Runs the kernels of attention in windows."""

from typing import Any

from torch import Tensor

from kitchen_attn import _exact, _views
from kitchen_core._ops.attn.window_reference import Windows
from kitchen_core._sdk import Gpu, Kernel, scratch

# Keys and values are packed about this much at a time.
PASS_BYTES = 1 << 29
_WIDEST = 128
# For one block's tiles, whose numbers are divided by a multiplication.
_MOST_KEYS = 1 << 20


def _problem(call: Windows) -> tuple[Any, ...]:
    """`WindowProblem` in window/launch.h. A window of twice the grid already covers it from everywhere."""
    (batch, planes, height, width, heads, channels), k = call.q.shape, call.k
    pairs = [(min(h, 2 * height), min(w, 2 * width)) for h, w in zip(call.heights, call.widths, strict=True)]
    heights, widths = zip(*(pairs if len(set(pairs)) > 1 else pairs[:1]), strict=True)
    sizes = batch, planes, k.shape[1], height, width, heads, k.shape[4], channels
    return sizes, tuple(call.rules), min(call.span, 2 * k.shape[1]), heights, widths, PASS_BYTES


def _run(gpu: Gpu, out: Tensor, *args: Any) -> None:
    call, wide = Windows(*args), _views.writable(out)
    problem, volumes = _problem(call), [_views.volume(x) for x in (*call[:3], wide)]
    workspace = scratch(out, gpu.launchers.window_workspace(problem))
    gpu.launch("attend_in_windows", problem, _exact.ELEMENTS[out.dtype], volumes, workspace, call.scale)
    if wide is not out:
        out.copy_(wide[..., : out.shape[-1]])


def _declines(gpu: Gpu, *args: Any) -> str | None:
    call = Windows(*args)
    dtype, channels = call.q.dtype, call.q.shape[5]
    if dtype not in _exact.ELEMENTS or channels > _WIDEST:
        return f"the kernel takes fp16 and bf16, with heads of up to {_WIDEST}"
    if not call.q.numel():
        return None
    problem, most = _problem(call), min(_MOST_KEYS, _exact.most_keys(gpu, dtype, channels))
    if len(problem[3]) > gpu.launchers.MOST_WINDOWS:
        return f"the kernel takes windows of their own for up to {gpu.launchers.MOST_WINDOWS} planes"
    return (
        f"the kernel takes windows of up to {most} keys"
        if gpu.launchers.window_keys(problem) > most
        else None
    )


KERNELS = [
    Kernel(
        op="window_attention",
        family="window_attention",
        run=_run,
        declines=_declines,
        needs=("f16", "bf16"),
        replayable=True,
    )
]
