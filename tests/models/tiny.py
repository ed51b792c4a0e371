"""Small models from the real diffusers, with random weights."""

from collections import Counter

import pytest
import torch

import kitchen_models as km

diffusers = pytest.importorskip("diffusers")

# These models have too few tokens for the default thresholds.
INT8_ALWAYS = km.Attention(int8_from=0)


def varied(model):
    """Norms start as ones and zeros, which would hide one that is skipped or swapped."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name and parameter.squeeze().ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def wan(**changes):
    config = {
        "num_attention_heads": 2, "attention_head_dim": 64, "in_channels": 4, "out_channels": 4,
        "text_dim": 32, "freq_dim": 32, "ffn_dim": 256, "num_layers": 2, "rope_max_seq_len": 32,
    }  # fmt: skip
    return varied(diffusers.WanTransformer3DModel(**config | changes))


def wan_inputs(dtype=torch.float32, batch=1, frames=3, side=10):
    return {
        "hidden_states": torch.randn(batch, 4, frames, side, side).to(dtype),
        "timestep": torch.linspace(900, 300, batch),
        "encoder_hidden_states": torch.randn(batch, 9, 32).to(dtype),
    }


def wan_vae(model_class=diffusers.AutoencoderKLWan, **changes):
    config = {
        "base_dim": 16, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1,
        "temperal_downsample": [False, True], "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4,
    }  # fmt: skip
    return varied(model_class(**config | changes))


def h3_transformer():
    return varied(
        diffusers.MiniMaxH3Transformer3DModel(
            num_attention_heads=2, attention_head_dim=32, hidden_size=48, num_layers=1, num_refiner_layers=1,
            ffn_dim=64, text_dim=16, time_embed_hidden_dim=16, time_embed_dim=16, rope_freq_dim=4,
        )
    )  # fmt: skip


def h3_inputs():
    return {
        "hidden_states": torch.randn(1, 20, 96), "audio_hidden_states": torch.randn(1, 4, 32),
        "encoder_hidden_states": torch.randn(1, 6, 16), "timestep": torch.tensor([0.3, 1.0]),
        "timestep_indices": (torch.arange(30) < 6).long(), "token_tags": torch.arange(30) % 3,
        "position_ids": torch.rand(30, 3) * 4, "text_indices": torch.arange(6),
        "audio_indices": torch.arange(6, 10), "video_indices": torch.arange(10, 30),
    }  # fmt: skip


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(1, 20, 4), "encoder_hidden_states": torch.randn(1, 6, 16),
        "pooled_projections": torch.randn(1, 16), "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(20, 3) * 4, "txt_ids": torch.zeros(6, 3),
    }  # fmt: skip


@torch.no_grad()
def denoise(model, inputs):
    out = model(**inputs, return_dict=False)[0]
    return torch.stack(out) if isinstance(out, list) else out


def op_counts(calls):
    return Counter(call.op.name for call in calls)


def offload(model, kind, device, folder=None):
    from accelerate import cpu_offload, cpu_offload_with_hook

    if kind == "model":
        cpu_offload_with_hook(model, device)
    elif kind == "sequential":
        cpu_offload(model, device, offload_buffers=True)
    else:
        groups = {"num_blocks_per_group": 1} if kind == "block_level" else {}
        groups |= {"offload_to_disk_path": folder and str(folder), "use_stream": device.type == "cuda"}
        model.enable_group_offload(device, offload_type=kind, **groups)
