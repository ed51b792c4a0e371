"""The convolutions and norms of a video VAE, channels last, in fp16."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._bench.case import Case, normal


def _channels_last(n: int, channels: int, *extents: int) -> Tensor:
    return normal(n, *extents, channels, dtype=torch.float16).movedim(-1, 1)


def _conv3d(channels: int, side: int, frames: int = 5) -> Case:
    return Case(
        "vae/conv3d",
        f"C{channels}-{frames}x{side}x{side}",
        lambda: (
            _channels_last(1, channels, frames, side, side),
            _channels_last(channels, channels, 3, 3, 3) * (27 * channels) ** -0.5,
        ),
        lambda library, x, weight: library.fp16_conv3d(x, weight),
        {"torch": functional.conv3d},
        operations=2 * (frames - 2) * (side - 2) ** 2 * 27 * channels**2,
    )


def _plain_norm_silu_pad(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    frames = functional.silu(functional.group_norm(x[0].transpose(0, 1), 32, weight, bias, 1e-6))
    padded = functional.pad(frames, (1, 1, 1, 1), "reflect").transpose(0, 1)[None]
    return functional.pad(padded, (0, 0, 0, 0, 2, 0)).contiguous(memory_format=torch.channels_last_3d)


def _group_norm(channels: int, frames: int, height: int, width: int) -> Case:
    return Case(
        "vae/group_norm",
        f"C{channels}-{frames}x{height}x{width}",
        lambda: (
            _channels_last(1, channels, frames, height, width),
            *normal(2, channels, dtype=torch.float16),
        ),
        lambda library, x, weight, bias: library.group_norm_silu_pad3d(x, weight, bias, pad=(1, 1, 1, 1, 2)),
        {"torch": _plain_norm_silu_pad},
        # The input is read twice: for the statistics, then for the result.
        bytes_moved=2 * channels * (2 * frames * height * width + (frames + 2) * (height + 2) * (width + 2)),
    )


CASES = [
    _conv3d(128, 130),
    _conv3d(128, 258),
    _conv3d(256, 130),
    _conv3d(512, 66),
    _group_norm(128, 5, 384, 672),
]
