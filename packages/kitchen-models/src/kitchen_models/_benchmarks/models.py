"""diffusers' models at their real widths, with random weights and fewer blocks, and inputs for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Each takes the diffusers module, and gives a model and a function that runs it or a copy of it.
Built = tuple[Any, Callable[[Any], Any]]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _denoiser(model: Any, **inputs: Any) -> Built:
    return model, lambda model: model(**inputs, return_dict=False)[0]


def _positions(tokens: int, side: int, axes: int) -> Tensor:
    index, ids = torch.arange(tokens), torch.zeros(tokens, axes)
    ids[:, 1], ids[:, 2] = index // side, index % side
    return ids


def flux(diffusers: Any) -> Built:
    return _denoiser(
        diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4),
        hidden_states=_normal(1, 4096, 64), encoder_hidden_states=_normal(1, 512, 4096),
        pooled_projections=_normal(1, 768), timestep=torch.full((1,), 0.5),
        img_ids=_positions(4096, 64, 3), txt_ids=torch.zeros(512, 3),
    )  # fmt: skip


def flux2(diffusers: Any) -> Built:
    half = torch.full((1,), 0.5)
    return _denoiser(
        diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=4, num_attention_heads=32),
        hidden_states=_normal(1, 4096, 128), encoder_hidden_states=_normal(1, 512, 15360),
        timestep=half, guidance=half, img_ids=_positions(4096, 64, 4), txt_ids=torch.zeros(512, 4),
    )  # fmt: skip


def qwen_image(diffusers: Any) -> Built:
    return _denoiser(
        diffusers.QwenImageTransformer2DModel(num_layers=6),
        hidden_states=_normal(1, 6889, 64), encoder_hidden_states=_normal(1, 128, 3584),
        timestep=torch.full((1,), 0.5), img_shapes=[(1, 83, 83)],
    )  # fmt: skip


def z_image(diffusers: Any) -> Built:
    model = diffusers.ZImageTransformer2DModel(n_layers=6, n_refiner_layers=1)
    for token in (model.x_pad_token, model.cap_pad_token):
        token.data.normal_()
    return _denoiser(
        model, x=[_normal(16, 1, 128, 128)], t=torch.full((1,), 0.5), cap_feats=[_normal(128, 2560)]
    )


def wan(diffusers: Any) -> Built:
    return _denoiser(
        diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=6),
        hidden_states=_normal(1, 16, 21, 60, 104), encoder_hidden_states=_normal(1, 512, 4096),
        timestep=torch.full((1,), 500),
    )  # fmt: skip


def h3(diffusers: Any) -> Built:
    text, audio, video = 256, 256, 14848
    index = torch.arange(text + audio + video)
    return _denoiser(
        diffusers.MiniMaxH3Transformer3DModel(num_layers=4, num_refiner_layers=1),
        hidden_states=_normal(1, video, 96), audio_hidden_states=_normal(1, audio, 32),
        encoder_hidden_states=_normal(1, text, 5120), timestep=torch.tensor([0.3, 1.0]),
        timestep_indices=(index < text).long(), token_tags=(index >= text).long() + (index >= text + audio),
        position_ids=_positions(len(index), 64, 3), text_indices=index[:text],
        audio_indices=index[text : text + audio], video_indices=index[text + audio :],
    )  # fmt: skip


def ltx(diffusers: Any) -> Built:
    return _denoiser(
        diffusers.LTXVideoTransformer3DModel(num_layers=12),
        hidden_states=_normal(2, 6144, 128), encoder_hidden_states=_normal(2, 128, 4096),
        timestep=torch.full((2,), 500), encoder_attention_mask=(torch.arange(128) < 90).repeat(2, 1),
        num_frames=16, height=16, width=24,
    )  # fmt: skip


def sdxl(diffusers: Any) -> Built:
    model = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280), transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20), cross_attention_dim=2048, use_linear_projection=True,
        addition_embed_type="text_time", addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )  # fmt: skip
    return _denoiser(
        model, sample=_normal(2, 4, 128, 128), timestep=torch.full((), 500),
        encoder_hidden_states=_normal(2, 77, 2048),
        added_cond_kwargs={"text_embeds": _normal(2, 1280), "time_ids": _normal(2, 6)},
    )  # fmt: skip


def image_vae(diffusers: Any, side: int) -> Built:
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512), layers_per_block=2,
    )  # fmt: skip
    latents = _normal(1, 4, side // 8, side // 8)
    return model, lambda model: model.decode(latents).sample


def wan_vae(diffusers: Any) -> Built:
    latents = _normal(1, 16, 5, 60, 104)
    return diffusers.AutoencoderKLWan(), lambda model: model.decode(latents).sample
