"""A small model of each fused family, with inputs for two batch items that differ in their timestep."""

import torch
from torch.utils._pytree import tree_map_only

from models.tiny import diffusers, h3_inputs, varied, wan, wan_inputs

TIMES = torch.tensor([0.9, 0.2])


def cast(inputs, device, dtype):
    """Positions and times stay exact."""

    def moved(name, x):
        is_data = x.is_floating_point() and not name.endswith(("ids", "timestep", "guidance"))
        return x.to(device, dtype if is_data else None)

    return {name: tree_map_only(torch.Tensor, lambda x, n=name: moved(n, x), x) for name, x in inputs.items()}


def flux():
    """Wide enough for the attention's result to lead the quantizer."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=2, attention_head_dim=64, num_attention_heads=4,
        joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(16, 24, 24),
    )  # fmt: skip
    return varied(model), {
        "hidden_states": torch.randn(2, 9, 4), "encoder_hidden_states": torch.randn(2, 4, 16),
        "pooled_projections": torch.randn(2, 16), "timestep": TIMES,
        "img_ids": torch.rand(9, 3) * 4, "txt_ids": torch.rand(4, 3),
    }  # fmt: skip


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, timestep_guidance_channels=16, axes_dims_rope=(8, 8, 8, 8),
    )  # fmt: skip
    return varied(model), {
        "hidden_states": torch.randn(2, 9, 4), "encoder_hidden_states": torch.randn(2, 4, 16),
        "timestep": TIMES, "guidance": TIMES, "img_ids": torch.rand(9, 4) * 4, "txt_ids": torch.rand(4, 4),
    }  # fmt: skip


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=4, out_channels=1, num_layers=2, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    return varied(model), {
        "hidden_states": torch.randn(2, 9, 4), "encoder_hidden_states": torch.randn(2, 4, 16),
        "encoder_hidden_states_mask": torch.arange(4) < torch.tensor([[4], [2]]),
        "timestep": TIMES, "img_shapes": [(1, 3, 3)] * 2,
    }  # fmt: skip


def z_image():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=96, n_layers=1, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=8,
        axes_dims=[8, 12, 12], axes_lens=[128, 16, 16],
    )  # fmt: skip
    torch.nn.init.normal_(model.x_pad_token), torch.nn.init.normal_(model.cap_pad_token)
    pictures, captions = list(torch.randn(2, 4, 1, 6, 6)), [torch.randn(5, 8), torch.randn(35, 8)]
    return varied(model), {"x": pictures, "t": TIMES, "cap_feats": captions}


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=64,
        num_layers=1, caption_channels=16,
    )  # fmt: skip
    return varied(model), {
        "hidden_states": torch.randn(2, 12, 4), "encoder_hidden_states": torch.randn(2, 4, 16),
        "encoder_attention_mask": torch.arange(4) < torch.tensor([[4], [2]]), "timestep": 1000 * TIMES,
        "num_frames": 2, "height": 2, "width": 3,
    }  # fmt: skip


def h3():
    model = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=2, attention_head_dim=64, hidden_size=48, num_layers=1, num_refiner_layers=1,
        ffn_dim=64, text_dim=16, time_embed_hidden_dim=16, time_embed_dim=16, rope_freq_dim=8,
    )  # fmt: skip
    return varied(model), h3_inputs()


def sdxl():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
        layers_per_block=1, cross_attention_dim=16, attention_head_dim=2, use_linear_projection=True,
        norm_num_groups=4,
    )  # fmt: skip
    return varied(model), {
        "sample": torch.randn(2, 4, 4, 4), "timestep": 1000 * TIMES,
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [4]]),
    }  # fmt: skip


DENOISERS = {
    "flux": flux,
    "flux2": flux2,
    "qwen-image": qwen_image,
    "z-image": z_image,
    "wan": lambda: (wan(), wan_inputs(batch=2, frames=2, side=4)),
    "ltx": ltx,
    "h3": h3,
    "sdxl": sdxl,
}
