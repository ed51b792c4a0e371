"""Brings tensors into the form that the kernels read: see `Volume` in csrc/common/volume.h."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.vae.volumes import empty_volume
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel

# A multiple of this many channels moves in 16-byte accesses.
RUN = 8


def is_volume(tensor: Tensor) -> bool:
    shape, strides = tensor.shape, tensor.stride()
    if shape[1] > 1 and strides[1] != 1:
        return False
    if shape[1] % RUN:
        return True
    steps = 0
    for axis in (0, 2, 3, 4):
        if shape[axis] > 1:
            steps |= strides[axis]
    return (tensor.data_ptr() | steps * tensor.element_size()) % 16 == 0


def packed_copy(tensor: Tensor) -> Tensor:
    return empty_volume(tensor, tensor.shape).copy_(tensor)


def volume(tensor: Tensor) -> Tensor:
    return tensor if is_volume(tensor) else packed_copy(tensor)


def strided(tensor: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    if tensor is None:
        return None, (0, 0, 0, 0, 0)
    tensor = volume(tensor)
    return tensor, tensor.stride()


def aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def typed(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if vector is None else (aligned(vector), DTYPE_CODES[vector.dtype])


def per_channel(vector: Tensor | None) -> tuple[Tensor | None, int, bool]:
    """A norm's weight or bias, which is (C,) or (N, C)."""
    return *typed(vector), vector is not None and vector.ndim == 2


def into_out(run: Callable[..., None]) -> Callable[..., None]:
    """Makes the `run` of an op's `_out` form from that of the op, whose output is always a volume."""

    def run_into(gpu: Gpu, _outputs: None, *args: Any) -> None:
        *inputs, out = args
        target = out if is_volume(out) else empty_volume(out, out.shape)
        run(gpu, target, *inputs)
        if target is not out:
            out.copy_(target)

    return run_into


def with_out(kernel: Kernel) -> list[Kernel]:
    """A VolumeOp's two kernels."""
    return [
        kernel,
        replace(kernel, op=f"{kernel.op}_out", run=into_out(kernel.run), variants=None, replayable=False),
    ]
