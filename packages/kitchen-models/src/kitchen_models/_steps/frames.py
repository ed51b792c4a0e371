"""Joins a chunk of video to the last frames of the one before, with the channels last."""

import torch
from torch import Tensor


def after(past: Tensor | None, x: Tensor) -> Tensor:
    """The frames of `past`, followed by room for those of x."""
    batch, channels, frames, height, width = x.shape
    before = 0 if past is None else past.shape[2]
    shape = (batch, channels, before + frames, height, width)
    room = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last_3d)
    if past is not None:
        room[:, :, :before] = past
    return room


def joined(past: Tensor, x: Tensor) -> Tensor:
    both = after(past, x)
    both[:, :, past.shape[2] :] = x
    return both
