"""MiniMax H3: the encoder of its video VAE."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_minimax_h3 as stock
from torch import Tensor, nn
from torch.nn import functional

import kitchen_core as ck
from kitchen_models._diffusers import convolution, norms
from kitchen_models._diffusers.override import Change, Fusion, Options
from kitchen_models._diffusers.twins import Twin, twin
from kitchen_models._steps import convolve


def _fuse_encoder(encoder: Any, _options: Options) -> Iterator[Change]:
    for module in encoder.modules():
        if type(module) is stock.MiniMaxH3VideoCausalConv3d:
            yield Change(module, _conv, (module is encoder.conv_out,), convolution.NOTE)
        elif (
            type(module) is stock.MiniMaxH3VideoResnetBlock3d
            and module.conv1.spatial_padding_mode == "reflect"
        ):
            yield Change(module, _block)
            for norm in (module.norm1, module.norm2):
                yield Change(norm, _group_norm_silu_pad, note=norms.SILU_NOTE)


def _conv(
    conv: Any, is_last: bool, x: Tensor, *, padded: bool = False, residual: Tensor | None = None
) -> Tensor:
    if conv.spatial_padding and not padded:
        x = functional.pad(x, (conv.spatial_padding,) * 4 + (0, 0), conv.spatial_padding_mode)
    padding = ((conv.temporal_padding, 0), (0, 0), (0, 0))
    out = convolve.run(x, conv.weight, conv.bias, conv.stride, padding, residual)
    return out.contiguous() if is_last else out


def _group_norm_silu_pad(norm: nn.GroupNorm, x: Tensor, margin: int) -> Tensor:
    pad = (margin, margin, margin, margin, 0)
    return ck.group_norm_silu_pad3d(x, norm.weight, norm.bias, norm.num_groups, norm.eps, pad)


def _block(block: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states
    shortcut = x if block.conv_shortcut is None else block.conv_shortcut(x)
    x = block.conv1(block.norm1(x, block.conv1.spatial_padding), padded=True)
    return block.conv2(block.norm2(x, block.conv2.spatial_padding), padded=True, residual=shortcut)


def twins() -> Iterator[Twin]:
    vae = stock.AutoencoderKLMiniMaxH3(
        block_out_channels=(4, 8), layers_per_block=1, spatial_downsample_factors=(2, 1),
        temporal_downsample_factors=(2, 1), norm_num_groups=2, decoder_num_layers=0,
        decoder_num_attention_heads=1,
    )  # fmt: skip
    yield twin(vae.encoder, torch.randn(1, 3, 3, 8, 8))


FUSIONS: dict[type, Fusion] = {stock.MiniMaxH3VideoEncoder3d: _fuse_encoder}
