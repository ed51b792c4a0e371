"""The convolutions and norms of a video VAE, channels last, in fp16."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base.bench_case import Case, normal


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


def _wan_conv3d(channels: int, filters: int, frames: int, height: int, width: int) -> Case:
    """Causal, with a bias. The peer and PyTorch need a padded copy."""
    return Case(
        "vae/causal_conv3d",
        f"C{channels}-K{filters}-{frames}x{height}x{width}",
        lambda: (
            _channels_last(1, channels, frames, height, width),
            _channels_last(filters, channels, 3, 3, 3) * (27 * channels) ** -0.5,
            normal(filters, dtype=torch.float16),
        ),
        lambda library, *args: library.fp16_conv3d(*args, padding=((2, 0), 1, 1)),
        {
            "torch": lambda x, weight, bias: functional.conv3d(
                functional.pad(x, (0, 0, 0, 0, 2, 0)), weight, bias, 1, (0, 1, 1)
            )
        },
        peer=lambda library, x, *rest: library.fp16_conv3d(functional.pad(x, (1, 1, 1, 1, 2, 0)), *rest),
        operations=2 * frames * height * width * 27 * channels * filters,
        show_memory=True,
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


def _plain_rms_norm_silu(x: Tensor, weight: Tensor) -> Tensor:
    return functional.silu(functional.rms_norm(x.movedim(1, -1), weight.shape, weight, 1e-6)).movedim(-1, 1)


def _rms_norm(channels: int, frames: int, height: int, width: int) -> Case:
    return Case(
        "vae/rms_norm",
        f"C{channels}-{frames}x{height}x{width}",
        lambda: (_channels_last(1, channels, frames, height, width), normal(channels, dtype=torch.float16)),
        lambda library, x, weight: library.rms_norm_silu_pad3d(x, weight),
        {"torch": _plain_rms_norm_silu},
        peer=False,
        bytes_moved=4 * channels * frames * height * width,
    )


CASES = [
    _conv3d(128, 130),
    _conv3d(128, 258),
    _conv3d(256, 130),
    _conv3d(512, 66),
    _wan_conv3d(384, 384, 2, 120, 208),
    _wan_conv3d(192, 192, 4, 240, 416),
    _wan_conv3d(96, 96, 4, 480, 832),
    _wan_conv3d(96, 3, 4, 480, 832),
    _group_norm(128, 5, 384, 672),
    _group_norm(256, 9, 64, 64),
    _group_norm(1024, 5, 16, 16),
    _rms_norm(96, 4, 480, 832),
    _rms_norm(384, 2, 120, 208),
]
