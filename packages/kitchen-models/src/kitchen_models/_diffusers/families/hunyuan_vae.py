"""Hunyuan's VAEs: HunyuanVideo's, 1.5's, HunyuanImage's and its refiner's. Activations stay channels-last."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.autoencoders import autoencoder_kl_hunyuan_video as video
from diffusers.models.autoencoders import autoencoder_kl_hunyuanimage as image
from diffusers.models.autoencoders import autoencoder_kl_hunyuanimage_refiner as refiner
from diffusers.models.autoencoders import autoencoder_kl_hunyuanvideo15 as video15
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_models._diffusers import convolution, norms, residual_block
from kitchen_models._diffusers.override import Change, Fusion, Options, pass_through, runs, stock_forward
from kitchen_models._diffusers.twins import Twin, vae_twin

_RMS_NORMS = (video15.HunyuanVideo15RMS_norm, refiner.HunyuanImageRefinerRMS_norm)


def _fuse_video_half(half: Any, _options: Options) -> Iterator[Change]:
    last_norm = half.conv_norm_out if hasattr(half, "conv_norm_out") else half.norm_out
    yield from _fuse_norms(half.conv_act, last_norm)
    yield from convolution.plan_all(half, last=half.conv_out)


def _fuse_norms(activation: nn.Module, *parts: nn.Module) -> Iterator[Change]:
    if type(activation) is nn.SiLU and all(type(norm) in (nn.GroupNorm, *_RMS_NORMS) for norm in parts):
        yield Change(activation, pass_through)
        yield from (Change(norm, _norm_silu, note=norms.SILU_NOTE) for norm in parts)


def _fuse_video_block(block: Any, _options: Options) -> Iterator[Change]:
    yield from _fuse_norms(block.nonlinearity, block.norm1, block.norm2)
    if block.conv1.pad_mode == block.conv2.pad_mode == "replicate":
        yield Change(block, _video_block)


def _fuse_causal_conv(causal: Any, _options: Options) -> Iterator[Change]:
    if causal.pad_mode == "replicate":
        yield Change(causal, _causal_conv)


def _edges(causal: Any) -> dict[str, Any]:
    return {"pad": causal.time_causal_padding, "replicate_pad": True, "replicate_frames": True}


def _causal_conv(causal: Any, hidden_states: Tensor) -> Tensor:
    if any(causal.time_causal_padding):
        hidden_states = ck.group_norm_silu_pad3d(hidden_states, silu=False, **_edges(causal))
    return causal.conv(hidden_states)


def _norm_silu(norm: Any, x: Tensor, **edges: Any) -> Tensor:
    if not isinstance(norm, nn.GroupNorm):
        return norms.unit_length_silu(norm, x, **edges)
    return ck.group_norm_silu_pad3d(
        x, norm.weight, norm.bias, norm.num_groups, norm.eps, across_frames=True, **edges
    )


def _video_block(block: Any, hidden_states: Tensor) -> Tensor:
    """Each norm writes the padding that its convolution needs, and the last convolution adds the shortcut."""
    x = hidden_states
    drops = block.training and hasattr(block, "dropout") and block.dropout.p
    if drops or not (runs(block.norm1, _norm_silu) and runs(block.norm2, _norm_silu)):
        return stock_forward(block, x)
    h = block.conv1.conv(block.norm1(x, **_edges(block.conv1)))
    h = block.norm2(h, **_edges(block.conv2))
    shortcut = x if block.conv_shortcut is None else block.conv_shortcut(x)
    return convolution.convolve(block.conv2.conv, h, residual=shortcut)


def _fuse_image_half(half: Any, options: Options) -> Iterator[Change]:
    yield from norms.plan_last_group_norm(half.norm_out, half.nonlinearity)
    for block in half.modules():
        if type(block) is image.HunyuanImageResnetBlock and residual_block.fits(block):
            yield Change(block, _image_block, (options.int8,))
            yield from residual_block.plan_parts(block, options.int8, contiguous=False)
    yield from convolution.plan_all(half, last=half.conv_out)
    yield from norms.plan_group_norms(half)


def _image_block(block: Any, int8: bool, x: Tensor) -> Tensor:
    return (
        residual_block.forward(block, x, int8) if residual_block.is_intact(block) else stock_forward(block, x)
    )


def twins() -> Iterator[Twin]:
    small: dict[str, Any] = {"latent_channels": 4, "layers_per_block": 1}
    yield vae_twin(
        video.AutoencoderKLHunyuanVideo(**small, block_out_channels=(4, 4, 4, 8), norm_num_groups=2),
        1,
        3,
        5,
        8,
        8,
    )
    for kind in (video15.AutoencoderKLHunyuanVideo15, refiner.AutoencoderKLHunyuanImageRefiner):
        vae = kind(
            **small, block_out_channels=(8, 8, 16), spatial_compression_ratio=4, temporal_compression_ratio=2
        )
        yield vae_twin(vae, 1, 3, 3, 8, 8)
    yield vae_twin(image.AutoencoderKLHunyuanImage(3, 3, 4, (32, 64), 1, 2, 8), 1, 3, 4, 4)


FUSIONS: dict[type, Fusion] = {
    video.HunyuanVideoEncoder3D: _fuse_video_half,
    video.HunyuanVideoDecoder3D: _fuse_video_half,
    video.HunyuanVideoResnetBlockCausal3D: _fuse_video_block,
    video.HunyuanVideoCausalConv3d: _fuse_causal_conv,
    video15.HunyuanVideo15Encoder3D: _fuse_video_half,
    video15.HunyuanVideo15Decoder3D: _fuse_video_half,
    video15.HunyuanVideo15ResnetBlock: _fuse_video_block,
    video15.HunyuanVideo15CausalConv3d: _fuse_causal_conv,
    refiner.HunyuanImageRefinerEncoder3D: _fuse_video_half,
    refiner.HunyuanImageRefinerDecoder3D: _fuse_video_half,
    refiner.HunyuanImageRefinerResnetBlock: _fuse_video_block,
    refiner.HunyuanImageRefinerCausalConv3d: _fuse_causal_conv,
    image.HunyuanImageEncoder2D: _fuse_image_half,
    image.HunyuanImageDecoder2D: _fuse_image_half,
}
