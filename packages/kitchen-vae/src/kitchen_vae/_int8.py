"""Runs the INT8 convolution and its quantizers."""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.vae.conv_parts import parts
from kitchen_core._ops.vae.volumes import one_frame
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel, scratch
from kitchen_vae._norm import own_stats
from kitchen_vae._tensors import aligned, per_channel, strided, typed, volume

# For tests and tuning: the index of a tile to use instead of the chosen one.
forced_tile = -1


def quantize_image(
    gpu: Gpu,
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
    parts: int = 0,
) -> None:
    (codes, scales), x = outputs, volume(one_frame(x))
    given = own_stats(gpu, x, num_groups, False, eps) if num_groups else None
    gpu.launch(
        "quantize_image",
        x=(x, x.stride()),
        dtype=DTYPE_CODES[x.dtype],
        height=x.shape[3],
        width=x.shape[4],
        weight=per_channel(weight),
        bias=per_channel(bias),
        stats=given,
        groups=num_groups,
        silu=silu,
        codes=codes,
        scales=scales,
        codes_shape=codes.shape,
        maxima=scratch(x, scales.nbytes * gpu.launchers.MOST_PATCH_PARTS),
        parts=parts,
    )


def _quantize_filters(gpu: Gpu, outputs: tuple[Tensor, Tensor], weight: Tensor, upsample: bool) -> None:
    filter_step, channel_step, row_step, column_step = weight.stride()
    gpu.launch(
        "quantize_filters",
        weight=(weight, (filter_step, channel_step, 0, row_step, column_step)),
        dtype=DTYPE_CODES[weight.dtype],
        filters=weight.shape[0],
        channels=weight.shape[1],
        upsample=upsample,
        codes=outputs[0],
        scales=outputs[1],
    )


def _convolve(
    gpu: Gpu,
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    height: int,
    width: int,
    dtype: torch.dtype,
    upsample: bool,
    tile: int | None = None,
) -> None:
    codes, scales, weight, weight_scale = map(aligned, (codes, scales, weight, weight_scale))
    item_bias = None if item_bias is None else aligned(item_bias)
    for part in parts(one_frame(out), bias, one_frame(residual), item_bias, upsample):
        patches = codes[part.items]
        gpu.launch(
            "convolve_int8",
            codes=patches,
            scales=scales[part.items],
            weight=weight[part.phase],
            weight_scales=weight_scale[part.phase],
            codes_shape=patches.shape,
            height=height,
            width=width,
            filters=weight.shape[1],
            side=weight.shape[2],
            phase=part.phase,
            bias=typed(part.bias),
            residual=strided(part.residual),
            out=(part.out, part.out.stride()),
            dtype=DTYPE_CODES[dtype],
            tile=forced_tile if tile is None else tile,
        )


def _too_many_pixels(_gpu: Gpu, x: Tensor, *_: Any) -> str | None:
    """x is an image in floats, or its codes."""
    pixels = x.numel() // x.shape[1 if x.ndim == 4 else 5]
    return "the batch has 2^30 pixels or more" if pixels >= 1 << 30 else None


KERNELS = [
    Kernel(
        op="group_norm_silu_int8",
        family="int8_conv",
        run=quantize_image,
        declines=_too_many_pixels,
        replayable=True,
        variants=lambda _: [{"parts": 3}],
    ),
    Kernel(op="quantize_int8_conv_weight", family="int8_conv", run=_quantize_filters, replayable=True),
    Kernel(
        op="int8_conv2d",
        family="int8_conv",
        run=_convolve,
        declines=_too_many_pixels,
        needs=("i8",),
        replayable=True,
        variants=lambda gpu: [{"tile": tile} for tile in range(gpu.launchers.INT8_TILES + gpu.hopper)],
    ),
]
