"""Reads the patches that ComfyUI would merge into a weight on every call, as one low-rank term."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LowRank = tuple[Tensor, Tensor]


def _placed(patch: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, float, list[int]] | None:
    """A plain LoRA's down, up and scale, and the row and column at which it starts."""
    strength, adapter, kept, part, function = patch
    if type(adapter).__name__ != "LoRAAdapter" or kept != 1 or function is not None:
        return None
    up, down, alpha, *variants = adapter.weights
    start, size = [0, 0], list(shape)
    if part is not None:
        start[part[0]], size[part[0]] = part[1:]
    if any(variant is not None for variant in variants) or not up.ndim == down.ndim == 2:
        return None
    if [len(up), down.shape[1]] != size or up.shape[1] != len(down):
        return None
    return down, up, strength * (1 if alpha is None else alpha / len(down)), start


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream | None:
    """None where ComfyUI itself would not copy in the background."""
    if device.type != "cuda":
        return None
    memory = sys.modules["comfy.model_management"]
    pins = getattr(memory, "MAX_PINNED_MEMORY", 0) > 0 and memory.device_supports_non_blocking(device)
    return torch.cuda.Stream(device) if pins else None


def _uploaded(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """A plain copy would wait for the GPU, and then no weight could travel while a layer runs."""
    stream = None if torch.compiler.is_compiling() else _upload_stream(device)
    if stream is None or not all(tensor.is_cpu for tensor in tensors):
        return [tensor.to(device) for tensor in tensors]
    current = torch.cuda.current_stream(device)
    with stream:
        copies = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
    current.wait_stream(stream)
    for copy in copies:
        copy.record_stream(current)
    return copies


def low_rank(
    patches: Iterable[Any], shape: tuple[int, ...], x: Tensor, up_dtype: torch.dtype
) -> LowRank | None:
    """(down, up) beside x. None unless the patches would do no more than add `up @ down` to the weight."""
    placed = [_placed(patch, shape) for patch in patches]
    if not placed or not all(placed):
        return None
    downs, ups = [], []
    for down, up, scale, (row, column) in filter(None, placed):
        down, up = _uploaded([down, up], x.device)
        if scale != 1:
            up = (up if up.dtype == up_dtype else up.float()) * scale
        down, up = down.to(x.dtype), up.to(up_dtype)
        if (len(up), down.shape[1]) != shape:
            down = functional.pad(down, (column, shape[1] - column - down.shape[1]))
            up = functional.pad(up, (0, 0, row, shape[0] - row - len(up)))
        downs.append(down)
        ups.append(up)
    return (downs[0], ups[0]) if len(ups) == 1 else (torch.cat(downs), torch.cat(ups, 1))


def added(y: Tensor, x: Tensor, term: LowRank) -> Tensor:
    down, up = term
    return torch.addmm(y.flatten(0, -2), functional.linear(x, down).flatten(0, -2), up.T).view(y.shape)
