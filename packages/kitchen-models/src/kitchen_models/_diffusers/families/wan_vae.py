"""Wan's VAE, and Qwen-Image's, which is the same under other names. Activations stay channels-last."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_qwenimage as qwen
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from kitchen_models._diffusers import convolution, norms
from kitchen_models._diffusers.override import Change, Fusion, Options, pass_through, stock_forward
from kitchen_models._diffusers.twins import Twin, vae_twin
from kitchen_models._steps import convolve, frames

_CHANNELS_LAST = torch.channels_last_3d
_CACHED_FRAMES = 2


def _fuse_vae(vae: Any, _options: Options) -> Iterator[Change]:
    for conv in (vae.encoder.conv_out, vae.quant_conv, vae.post_quant_conv, vae.decoder.conv_out):
        if type(conv) in (wan.WanCausalConv3d, qwen.QwenImageCausalConv3d):
            yield Change(conv, _causal_conv, (True,), convolution.NOTE)
    for half in (vae.encoder, vae.decoder):
        yield from _fuse_norms(half.nonlinearity, half.norm_out)


def _fuse_norms(activation: nn.Module, *parts: nn.Module) -> Iterator[Change]:
    if type(activation) is nn.SiLU:
        yield Change(activation, pass_through)
        yield from (Change(norm, norms.unit_length_silu, note=norms.SILU_NOTE) for norm in parts)


def _fuse_conv(conv: Any, _options: Options) -> Iterator[Change]:
    yield Change(conv, _causal_conv, (False,), convolution.NOTE)


def _fuse_block(block: Any, _options: Options) -> Iterator[Change]:
    yield from _fuse_norms(block.nonlinearity, block.norm1, block.norm2)
    if type(block.nonlinearity) is nn.SiLU and block.dropout.p == 0:
        yield Change(block, _block)


def _fuse_resample(module: Any, _options: Options) -> Iterator[Change]:
    if isinstance(module.resample, nn.Sequential):
        first, conv = module.resample
        if isinstance(first, nn.Upsample) and (first.mode, first.scale_factor) == ("nearest-exact", (2, 2)):
            yield Change(module.resample, _upsample, note="upsampling in the convolution")
        yield from convolution.plan(conv)


def _fuse_attention(block: Any, _options: Options) -> Iterator[Change]:
    yield Change(block, _attention_block)


def _causal_conv(
    conv: Any,
    is_last: bool,
    x: Tensor,
    cache_x: Tensor | None = None,
    *,
    past_frames: int = 0,
    residual: Tensor | None = None,
) -> Tensor:
    """x may begin with `past_frames` frames of the chunk before. Zeros stand in for any that are missing."""
    width, _, height, _, front, _ = conv._padding
    if cache_x is not None and front:
        past_frames, x = cache_x.shape[2], frames.joined(cache_x, x)
    padding = ((front - past_frames, 0), (height, height), (width, width))
    out = convolve.run(x, conv.weight, conv.bias, conv.stride, padding, residual)
    return out.contiguous() if is_last else out


def _upsample(steps: nn.Sequential, input: Tensor) -> Tensor:
    return convolution.convolve_doubled(steps[1], input)


def _attention_block(block: nn.Module, x: Tensor) -> Tensor:
    """On a channels-last input, torch 2.13 compiles the stock block wrongly for the CPU."""
    return stock_forward(block, x.contiguous()).contiguous(memory_format=_CHANNELS_LAST)


def _block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    """Each norm writes straight after the cached frames, and the last convolution adds the shortcut."""
    if feat_cache is None or torch.is_grad_enabled():
        return stock_forward(block, x, feat_cache, feat_idx)
    shortcut = block.conv_shortcut(x)
    for norm, conv, residual in ((block.norm1, block.conv1, None), (block.norm2, block.conv2, shortcut)):
        slot = feat_idx[0]
        feat_idx[0] += 1
        joined = frames.after(feat_cache[slot], x)
        past_frames = joined.shape[2] - x.shape[2]
        norm(x, out=joined[:, :, past_frames:])
        feat_cache[slot] = x = None  # type: ignore[assignment]
        feat_cache[slot] = joined[:, :, -_CACHED_FRAMES:].clone()
        x = conv(joined, past_frames=past_frames, residual=residual)
        del joined
    return x


def twins() -> Iterator[Twin]:
    for kind in (wan.AutoencoderKLWan, qwen.AutoencoderKLQwenImage):
        vae = kind(base_dim=4, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])
        yield vae_twin(vae, 1, 3, 5, 4, 4)


FUSIONS: dict[type, Fusion] = {
    **dict.fromkeys((wan.AutoencoderKLWan, qwen.AutoencoderKLQwenImage), _fuse_vae),
    **dict.fromkeys((wan.WanCausalConv3d, qwen.QwenImageCausalConv3d), _fuse_conv),
    **dict.fromkeys((wan.WanResidualBlock, qwen.QwenImageResidualBlock), _fuse_block),
    **dict.fromkeys((wan.WanResample, qwen.QwenImageResample), _fuse_resample),
    **dict.fromkeys((wan.WanAttentionBlock, qwen.QwenImageAttentionBlock), _fuse_attention),
}
