"""Runs the convolution kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.vae.conv3d import result_shape
from kitchen_core._ops.vae.conv_parts import parts
from kitchen_core._ops.vae.volumes import empty_volume
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel
from kitchen_vae._tensors import RUN, aligned, packed_copy, strided, typed, volume, with_out

# For tests and tuning: the index of a tile to use instead of the chosen one.
forced_tile = -1


def _widened(tensor: Tensor) -> Tensor:
    """A copy with zero channels added, up to a whole number of runs."""
    batch, channels, *extents = tensor.shape
    wide = empty_volume(tensor, (batch, channels + -channels % RUN, *extents)).zero_()
    wide[:, :channels] = tensor
    return wide


def _filters(gpu: Gpu, weight: Tensor, upsample: bool) -> Sequence[Tensor]:
    """The weight of each phase, with channels last."""
    if not upsample:
        packed = weight.data_ptr() % 16 == 0 and weight.is_contiguous(memory_format=torch.channels_last_3d)
        return [weight if packed else packed_copy(weight)]
    filters, channels, frames, _, _ = weight.shape
    folded = weight.new_empty(4, filters, frames, 2, 2, channels)
    gpu.launch(
        "fold_filters",
        weight=(weight, weight.stride()),
        shape=weight.shape,
        dtype=DTYPE_CODES[weight.dtype],
        folded=folded,
    )
    return folded.movedim(5, 2).unbind()


def convolve(
    gpu: Gpu,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
    tile: int | None = None,
) -> None:
    if x.numel() == 0:  # All sums are zero: one pixel of zeros, under one tap, gives the same.
        x, weight = (
            x.new_zeros(1).expand(out.shape[0], 1, *out.shape[2:]),
            x.new_zeros(out.shape[1], 1, 1, 1, 1),
        )
        stride, padding, upsample = (1, 1, 1), (0,) * 6, False
    if x.shape[1] % RUN:
        x, weight = _widened(x), _widened(weight)
    x, filters = volume(x), _filters(gpu, weight, upsample)
    for part in parts(out, bias, residual, None if item_bias is None else aligned(item_bias), upsample):
        gpu.launch(
            "convolve",
            x=(x if len(part.out) == len(x) else x[part.items], x.stride()),
            residual=strided(part.residual),
            out=(part.out, part.out.stride()),
            weight=filters[part.phase],
            bias=typed(part.bias),
            x_shape=x.shape,
            weight_shape=filters[part.phase].shape,
            out_shape=part.out.shape,
            dtype=DTYPE_CODES[x.dtype],
            strides=stride,
            padding=part.padding(padding),
            tile=forced_tile if tile is None else tile,
        )


def _tiles(gpu: Gpu) -> list[dict[str, int]]:
    return [
        {"tile": tile} for tile in range(gpu.launchers.TILES if gpu.hopper else gpu.launchers.PORTABLE_TILES)
    ]


def declines(gpu: Gpu, x: Tensor, weight: Tensor, *args: Any) -> str | None:
    stride, padding, upsample = args[3:6]
    if x.dtype == torch.float32:
        return "the kernel takes fp16 and bf16, not fp32"
    batch, channels, depth, height, width = x.shape
    _, _, *taps = weight.shape
    if any(padding) and max(taps) > gpu.launchers.MOST_PADDED_TAPS:
        return f"with padding, the kernel takes at most {gpu.launchers.MOST_PADDED_TAPS} taps along an axis"
    if (channels + RUN) * taps[0] * taps[1] * taps[2] >= 1 << 23:
        return "a filter has 2^23 elements or more"
    if upsample and weight.numel() >= 1 << 30:
        return "the weight of an upsampling has 2^30 elements or more"
    if max(stride) >= 1 << 30:
        return "a stride is 2^30 or more"
    padded = (
        (depth + padding[0] + padding[1])
        * (height + padding[2] + padding[3])
        * (width + padding[4] + padding[5])
    )
    return "the padded input has 2^30 pixels or more" if batch * padded >= 1 << 30 else None


def torch_is_faster(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
    *_: Any,
) -> bool:
    """Against cuDNN, as measured on an H100 and an H200 over the layers of the H3 and Wan VAEs."""
    if gpu.isa != "nvidia" or not torch.backends.cudnn.enabled:
        return False
    # cuDNN beats the portable loop, and Hopper's where taps share no copy or the tiles do not fill the GPU.
    if gpu.code_target != "sm_90a" or stride[1] > 1 or stride[2] > 1:
        return True
    filters, channels, *taps = weight.shape
    enough = 1 << 20 if channels > RUN else 1 << 23
    if math.prod(result_shape(x, weight, stride, padding, upsample)) < enough:
        return True
    # The tile for ragged filter counts has narrow stores, which only a deep sum hides.
    if filters % 32 and math.prod(taps) * channels < 2048:
        return True
    # At its favourite widths it draws level, unless it needs another pass for what the kernel fuses.
    fused = (
        upsample
        or any(term is not None for term in (bias, residual, item_bias))
        or padding[::2] != padding[1::2]
    )
    return not fused and filters % 128 == 0 and channels % 64 == 0


KERNELS = with_out(
    Kernel(
        op="fp16_conv3d",
        family="conv3d",
        run=convolve,
        declines=declines,
        torch_is_faster=torch_is_faster,
        needs=("f16", "bf16"),
        replayable=True,
        variants=_tiles,
    )
)
