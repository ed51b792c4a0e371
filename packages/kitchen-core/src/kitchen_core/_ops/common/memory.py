"""What ComfyUI's memory manager asks of comfy-kitchen."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._engine.functions import public
from kitchen_core._ops.common.chunks import chunks


@public(None)
def memmove(dst: Tensor, src: Tensor) -> None:
    """Copy the bytes of one contiguous tensor into another. They may overlap: it goes 16 MiB at a time."""
    for argument, tensor in (("dst", dst), ("src", src)):
        checks.tensor("memmove", argument, tensor, (getattr(tensor, "dtype", torch.uint8),))
        if not tensor.is_contiguous():
            checks.refuse("memmove", argument, f"of strides {tensor.stride()}", "contiguous")
    if (dst.nbytes, dst.device) != (src.nbytes, src.device):
        checks.refuse(
            "memmove", "src", f"{src.nbytes} bytes on {src.device}", f"{dst.nbytes} bytes on {dst.device}"
        )
    if not src.nbytes:
        return
    target, source = (tensor.detach().view(-1).view(torch.uint8) for tensor in (dst, src))
    distance, parts = target.data_ptr() - source.data_ptr(), list(chunks(src.nbytes, 1))
    for part in reversed(parts) if distance > 0 else parts:
        target[part] = source[part].clone() if abs(distance) < part.stop - part.start else source[part]


@public(None)
def set_allocation_context(context: AbstractContextManager[Any] | None) -> None:
    """comfy-kitchen enters this around tensors that it keeps between calls. Kitchen's ops keep none."""
    if context is not None and not isinstance(context, AbstractContextManager):
        checks.refuse(
            "set_allocation_context",
            "context",
            f"of type {type(context).__name__}",
            "a context manager or None",
        )
