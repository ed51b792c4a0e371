"""The VAEs whose norms and blocks are fused. Each is first checked on a tiny twin, made by ComfyUI's code."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kitchen_models.comfyui._vae import IMAGE, WAN, hook_family

_WAN = {"dim": 4, "z_dim": 4, "num_res_blocks": 1}


def _pair(encoder: nn.Module, decoder: nn.Module) -> nn.Module:
    return nn.ModuleDict({"encoder": encoder, "decoder": decoder})


def _image(home: Any) -> nn.Module:
    sizes = {"ch": 32, "ch_mult": (1, 2), "num_res_blocks": 1, "attn_resolutions": [], "resolution": 8}
    sizes |= {"in_channels": 3, "out_ch": 3, "z_channels": 4, "double_z": False}
    video = {"conv3d": True, "time_compress": 2}
    return nn.ModuleList(
        _pair(home.Encoder(**sizes, **more), home.Decoder(**sizes, **more)) for more in ({}, video)
    )


def _run_image(twins: Any) -> Tensor:
    inputs = torch.randn(2, 3, 4, 6), torch.randn(1, 3, 5, 4, 6)
    return torch.cat([_through(pair, x).flatten() for pair, x in zip(twins, inputs, strict=True)])


def _through(pair: Any, x: Tensor) -> Tensor:
    return pair.decoder(pair.encoder(x))


def _hunyuan(home: Any) -> nn.Module:
    sizes = {"in_channels": 3, "out_channels": 3, "z_channels": 4, "block_out_channels": [8, 16]}
    sizes |= {"num_res_blocks": 1, "ffactor_spatial": 2, "ffactor_temporal": 2}
    return _pair(home.Encoder(**sizes), home.Decoder(**sizes))


def _ltx(home: Any) -> nn.Module:
    blocks = [["res_x", {"num_layers": 1}], ["compress_all", {"residual": True, "multiplier": 2}]]
    common = {"dims": 3, "base_channels": 8, "patch_size": 2, "norm_layer": "pixel_norm"}
    return _pair(
        home.Encoder(
            out_channels=4,
            blocks=[blocks[0], ["compress_all_res", {"multiplier": 2}]],
            latent_log_var="none",
            **common,
        ),
        home.Decoder(in_channels=4, blocks=blocks, causal=False, spatial_padding_mode="reflect", **common),
    )


def _h3(home: Any) -> nn.Module:
    """Its decoder is a transformer."""
    return nn.ModuleDict({"encoder": home.EncoderFCN3D(32, (1, 2), (2, 1), (2, 1), 1, 3, 4)})


def _coded(side: int, vae: Any) -> Tensor:
    return vae.decode(vae.encode(torch.randn(1, 3, 9, side, side)))


FAMILIES = {
    "image and Hunyuan Video VAEs": partial(hook_family, IMAGE, _image, _run_image),
    "Wan 2.1 and Qwen-Image VAE": partial(
        hook_family,
        WAN,
        lambda home: home.WanVAE(**_WAN, temperal_downsample=[False, True, True]),
        partial(_coded, 16),
    ),
    "Wan 2.2 VAE": partial(
        hook_family,
        f"{WAN}2_2",
        lambda home: home.WanVAE(**_WAN, dec_dim=4, temperal_downsample=[False, True, True]),
        partial(_coded, 32),
    ),
    "Hunyuan 1.5 VAE": partial(
        hook_family,
        "comfy.ldm.hunyuan_video.vae_refiner",
        _hunyuan,
        lambda pair: pair.decoder(pair.encoder(torch.randn(1, 3, 5, 4, 6))[:, :4]),
    ),
    "LTX VAE": partial(
        hook_family,
        "comfy.ldm.lightricks.vae.causal_video_autoencoder",
        _ltx,
        lambda pair: _through(pair, torch.randn(1, 3, 5, 8, 12)),
    ),
    "H3 VAE": partial(
        hook_family, "comfy.ldm.minimax.vae", _h3, lambda vae: vae.encoder(torch.randn(1, 3, 5, 6, 8))
    ),
}
