"""The video VAEs of LTX and LTX 2. Activations stay channels-last."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_ltx as ltx
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as ltx2
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_models._diffusers import convolution, norms
from kitchen_models._diffusers.override import Change, Fusion, Options, pass_through, stock_forward
from kitchen_models._diffusers.twins import Twin, twin, vae_twin


def _fuse_half(half: Any, _options: Options) -> Iterator[Change]:
    # A timestep's modulation comes between the norm and the activation.
    silu = type(half.conv_act) is nn.SiLU and getattr(half, "time_embedder", None) is None
    if _has_no_weight(half.norm_out):
        yield Change(half.norm_out, _last_norm, (silu,), norms.SILU_NOTE if silu else "RMS norm")
        if silu:
            yield Change(half.conv_act, pass_through)
    yield from convolution.plan_all(half, last=half.conv_out)


def _has_no_weight(norm: nn.Module) -> bool:
    return not list(norm.parameters())


def _last_norm(norm: Any, silu: bool, x: Tensor) -> Tensor:
    if type(norm) is ltx2.PerChannelRMSNorm:
        return ck.rms_norm_silu_pad3d(x, eps=norm.eps, silu=silu)
    return ck.rms_norm_silu_pad3d(x.movedim(-1, 1), eps=norm.eps, silu=silu).movedim(1, -1)


def _fuse_block(block: Any, _options: Options) -> Iterator[Change]:
    if type(block.nonlinearity) is nn.SiLU and _has_no_weight(block.norm1) and _has_no_weight(block.norm2):
        yield Change(block, _block, note="fused norms and SiLU")


def _fuse_causal_conv(causal: Any, _options: Options) -> Iterator[Change]:
    yield Change(causal, _causal_conv)


def _takes_padded(wrapper: Any) -> bool:
    return convolution.takes_terms(wrapper.conv) and wrapper.conv.padding_mode in ("zeros", "reflect")


def _edges(wrapper: Any, causal: bool) -> dict[str, Any]:
    """The frames that are repeated, and any mirrored border. The convolution itself adds zeros."""
    frames, conv = wrapper.kernel_size[0] - 1, wrapper.conv
    _, height, width = conv.padding if conv.padding_mode == "reflect" else (0, 0, 0)
    # LTX says it for each layer, and LTX 2 for each call.
    ends = (frames, 0) if getattr(wrapper, "is_causal", causal) else (frames // 2, frames // 2)
    return {"pad": (width, width, height, height, *ends), "replicate_frames": True}


def _convolve(wrapper: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return wrapper.conv(x, padded=wrapper.conv.padding_mode == "reflect", residual=residual)


def _causal_conv(wrapper: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not _takes_padded(wrapper):
        return stock_forward(wrapper, hidden_states, *args, **kwargs)
    edges = _edges(wrapper, args[0] if args else kwargs.get("causal", True))
    if any(edges["pad"]):
        hidden_states = ck.group_norm_silu_pad3d(hidden_states, silu=False, **edges)
    return _convolve(wrapper, hidden_states)


def _block(
    block: Any, inputs: Tensor, temb: Tensor | None = None, generator: Any = None, causal: bool = True
) -> Tensor:
    """Each norm takes the modulation and writes the padding, and the last convolution adds the shortcut."""
    if not (_takes_padded(block.conv1) and _takes_padded(block.conv2)) or (
        block.training and block.dropout.p
    ):
        more = (causal,) if type(block) is ltx2.LTX2VideoResnetBlock3d else ()
        return stock_forward(block, inputs, temb, generator, *more)
    first = second = (None, None)
    if block.scale_shift_table is not None:
        assert temb is not None
        terms = temb.reshape(len(temb), 4, -1).float() + block.scale_shift_table
        shift_1, scale_1, shift_2, scale_2 = terms.expand(len(inputs), -1, -1).unbind(1)
        first, second = (1 + scale_1, shift_1), (1 + scale_2, shift_2)
    h = ck.rms_norm_silu_pad3d(inputs, *first, block.norm1.eps, **_edges(block.conv1, causal))
    h = _with_noise(_convolve(block.conv1, h), block.per_channel_scale1, generator)
    h = ck.rms_norm_silu_pad3d(h, *second, block.norm2.eps, **_edges(block.conv2, causal))
    if block.norm3 is not None:
        inputs = block.norm3(inputs.movedim(1, -1)).movedim(-1, 1)
    if block.conv_shortcut is not None:
        inputs = block.conv_shortcut(inputs)
    return _with_noise(_convolve(block.conv2, h, inputs), block.per_channel_scale2, generator)


def _with_noise(x: Tensor, strength: Tensor | None, generator: Any) -> Tensor:
    if strength is None:
        return x
    noise = torch.randn(x.shape[-2:], generator=generator, device=x.device, dtype=x.dtype)
    return x.addcmul(noise, strength[:, None])


def twins() -> Iterator[Twin]:
    config: dict[str, Any] = {
        "latent_channels": 4, "block_out_channels": (8, 16), "decoder_block_out_channels": (8, 16),
        "layers_per_block": (1, 1, 1), "decoder_layers_per_block": (1, 1, 1), "patch_size": 1,
        "spatio_temporal_scaling": (True, False), "decoder_spatio_temporal_scaling": (True, False),
        "decoder_inject_noise": (False,) * 3, "upsample_residual": (False,) * 2, "upsample_factor": (1, 1),
    }  # fmt: skip
    yield vae_twin(ltx.AutoencoderKLLTXVideo(**config), 1, 3, 3, 4, 4)
    for kind in (ltx.LTXVideoResnetBlock3d, ltx2.LTX2VideoResnetBlock3d):
        yield twin(
            kind(4, timestep_conditioning=True), torch.randn(2, 4, 3, 4, 4), torch.randn(2, 16, 1, 1, 1)
        )
    config |= {
        "down_block_types": ("LTX2VideoDownBlock3D",) * 2,
        "downsample_type": ("spatiotemporal", "spatial"),
    }
    config |= dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True, True))
    yield vae_twin(ltx2.AutoencoderKLLTX2Video(**config, decoder_causal=False), 1, 3, 3, 8, 8)


FUSIONS: dict[type, Fusion] = {
    **dict.fromkeys((ltx.LTXVideoEncoder3d, ltx2.LTX2VideoEncoder3d), _fuse_half),
    **dict.fromkeys((ltx.LTXVideoDecoder3d, ltx2.LTX2VideoDecoder3d), _fuse_half),
    **dict.fromkeys((ltx.LTXVideoResnetBlock3d, ltx2.LTX2VideoResnetBlock3d), _fuse_block),
    **dict.fromkeys((ltx.LTXVideoCausalConv3d, ltx2.LTX2VideoCausalConv3d), _fuse_causal_conv),
}
