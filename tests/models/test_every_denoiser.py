"""Every denoiser class of diffusers, made small and optimized, against the stock model."""

import copy

import pytest
import torch

import kitchen_models as km
from measures import nrmse
from models.any_denoiser import CLASSES, TEXT, WIDE, B, build, result
from models.denoisers import DENOISERS

# Their inputs need a pipeline's own code to make: caches, packed sequences, cameras or molecules.
LEFT_OUT = (
    "AnyFlowFARTransformer3DModel", "Cosmos3OmniTransformer", "KandinskyS2VTransformer3DModel",
    "RFD4ProteinaTransformer", "SanaWMTransformer3DModel", "SanaWMLTX2RefinerTransformer3DModel",
    "WanAnimate2Transformer3DModel",
)  # fmt: skip


def special():
    """What the rules cannot guess: settings, and inputs."""
    r, four = torch.randn, {"in_channels": 4}
    _, h3 = DENOISERS["h3"]()
    return {
        "AceStepTransformer1DModel": ({"in_channels": 128}, {"hidden_states": r(B, 16, 64),
            "context_latents": r(B, 16, 64), "timestep_r": torch.zeros(B),
            "encoder_hidden_states": r(B, TEXT, 256)}),
        "DiTTransformer2DModel": ({}, {"class_labels": torch.tensor([3, 5])}),
        "DualTransformer2DModel": ({"in_channels": 32, "cross_attention_dim": WIDE},
            {"encoder_hidden_states": r(B, 77 + 257, WIDE)}),
        "Transformer2DModel": ({"in_channels": 32, "cross_attention_dim": WIDE}, {}),
        "DreamLiteTransformer2DModel": ({"in_channels": 32, "cross_attention_dim": WIDE}, {}),
        "TransformerTemporalModel": ({"in_channels": 32}, {"num_frames": 2, "encoder_hidden_states": None}),
        "HunyuanDiT2DModel": (four | {"patch_size": 2, "text_len": TEXT, "text_len_t5": TEXT,
            "use_style_cond_and_image_meta_size": False}, {"encoder_hidden_states_t5": r(B, TEXT, WIDE)}),
        "LatteTransformer3DModel": (four | {"patch_size": 2, "video_length": 3, "caption_channels": WIDE,
            "cross_attention_dim": 176, "out_channels": 8, "norm_type": "ada_norm_single",
            "num_embeds_ada_norm": 1000, "sample_size": 8}, {"encoder_attention_mask": None}),
        "LuminaNextDiT2DModel": ({"num_kv_heads": 2},
            {"image_rotary_emb": torch.polar(torch.ones(8, 8, 36), r(8, 8, 36)),
            "cross_attention_kwargs": {}}),
        "PixArtTransformer2DModel": ({"caption_channels": WIDE}, {}),
        "PriorTransformer": ({"num_embeddings": TEXT}, {"hidden_states": r(B, WIDE)}),
        "StableAudioDiTModel": ({}, {"global_hidden_states": r(B, 1, WIDE), "encoder_attention_mask": None}),
        "StableAudio3DiTModel": ({"cond_token_dim": WIDE}, {"global_hidden_states": r(B, WIDE),
            "encoder_hidden_states": r(B, TEXT, WIDE)}),
        "EasyAnimateTransformer3DModel": (four | {"out_channels": 4, "patch_size": 2}, {}),
        "ErnieImageTransformer2DModel": ({}, {"text_bth": r(B, TEXT, WIDE),
            "text_lens": torch.tensor([TEXT, 5])}),
        "GlmImageTransformer2DModel": ({}, {"prior_token_id": torch.randint(WIDE, (B, 16)),
            "prior_token_drop": torch.zeros(B, 16).bool()}),
        "HiDreamImageTransformer2DModel": (four | {"patch_size": 2, "caption_channels": [WIDE, WIDE],
            "llama_layers": [0, 1], "axes_dims_rope": (64, 32, 32)},
            {"encoder_hidden_states_t5": r(B, TEXT, WIDE),
            "encoder_hidden_states_llama3": r(2, B, TEXT, WIDE)}),
        "HunyuanVideo15Transformer3DModel": ({}, {"encoder_hidden_states_2": r(B, TEXT, WIDE),
            "image_embeds": r(B, 4, WIDE)}),
        "HunyuanVideoFramepackTransformer3DModel": ({"has_image_proj": True, "has_clean_x_embedder": True},
            {"image_embeds": r(B, 4, WIDE), "indices_latents": torch.arange(3),
            "latents_clean": r(B, 16, 1, 8, 8), "indices_latents_clean": torch.arange(1),
            "latents_history_2x": r(B, 16, 2, 8, 8), "indices_latents_history_2x": torch.arange(2),
            "latents_history_4x": r(B, 16, 4, 8, 8), "indices_latents_history_4x": torch.arange(4)}),
        "Kandinsky5Transformer3DModel": ({}, {"hidden_states": r(B, 3, 8, 8, 4),
            "visual_rope_pos": [torch.arange(n) for n in (3, 4, 4)], "text_rope_pos": torch.arange(TEXT)}),
        "Kandinsky6Transformer3DModel": ({"model_dim": 128}, {"hidden_states": r(B, 3, 8, 8, 33)}),
        "Krea2Transformer2DModel": ({}, {"encoder_hidden_states": r(B, TEXT, 1, WIDE),
            "position_ids": torch.randint(4, (24, 3))}),
        "LTXVideoTransformer3DModel": ({}, {"num_frames": 1, "height": 4, "width": 4}),
        "LTX2VideoTransformer3DModel": ({"audio_cross_attention_dim": 128},
            {"audio_hidden_states": r(B, 4, 128), "audio_encoder_hidden_states": r(B, TEXT, WIDE),
            "num_frames": 1, "height": 4, "width": 4, "audio_num_frames": 4}),
        "WanVACETransformer3DModel": ({"vace_layers": [0]}, {"control_hidden_states": r(B, 96, 3, 8, 8)}),
        "I2VGenXLUNet": ({}, {"fps": torch.tensor([8, 16]), "image_latents": r(B, 4, 3, 8, 8),
            "image_embeddings": r(B, WIDE)}),
        "Kandinsky3UNet": ({"groups": 4, "block_out_channels": (32, 64), "layers_per_block": 2},
            {"sample": r(B, 4, 16, 16)}),
        "UNetSpatioTemporalConditionModel": ({"num_attention_heads": 2,
            "projection_class_embeddings_input_dim": 768}, {"added_time_ids": r(B, 3),
            "encoder_hidden_states": r(B, 1, WIDE)}),
        "StableCascadeUNet": ({"conditioning_dim": WIDE, "clip_text_pooled_in_channels": WIDE,
            "num_attention_heads": (2, 2), "down_num_layers_per_block": (1, 1),
            "up_num_layers_per_block": (1, 1)}, {"clip_text_pooled": r(B, 1, WIDE)}),
        "UNet1DModel": ({"extra_in_channels": 64}, {"sample": r(B, 2, 64)}),
        "UNetMotionModel": ({}, {"encoder_hidden_states": r(B * 3, TEXT, WIDE)}),
        "AnyFlowTransformer3DModel": ({}, {"timestep": 900 * torch.rand(B, 3),
            "r_timestep": 90 * torch.rand(B, 3)}),
        "BriaFiboTransformer2DModel": ({}, {"text_encoder_layers": [r(B, TEXT, WIDE)] * 2}),
        "BriaFibo2Transformer2DModel": ({"injection_layer_ids": (0,)},
            {"encoder_hidden_states": r(B, 2, TEXT, WIDE)}),
        "Ideogram4Transformer2DModel": ({}, {"encoder_hidden_states": r(B, 16, WIDE),
            "position_ids": torch.randint(4, (B, 16, 3)), "segment_ids": torch.ones(B, 16).long(),
            "indicator": torch.tensor([3] * 6 + [2] * 10).expand(B, -1)}),
        "JoyImageEditPlusTransformer3DModel": ({}, {"hidden_states": r(B, 16, 16, 1, 2, 2),
            "shape_list": [[(1, 4, 4)]] * B}),
        "Kandinsky6SRTransformer3DModel": ({}, {"hidden_states": r(B, 3, 8, 8, 129)}),
        "MiniMaxH3Transformer3DModel": (dict(DENOISERS["h3"]()[0].config), h3),
        "MiniMaxH3ImageTransformer2DModel": ({"rope_freq_dim": 8}, {"hidden_states": r(B, 16, 96),
            "timestep": torch.tensor([0.5]), "timestep_indices": torch.zeros(24).long(),
            "token_tags": (torch.arange(24) < TEXT).long(), "position_ids": r(24, 3),
            "image_indices": torch.arange(TEXT, 24), "text_indices": torch.arange(TEXT),
            "pdd_step_index": 0}),
        "CosmosTransformer3DModel": ({"concat_padding_mask": False}, {}),
        "MiniMaxMusic3Transformer1DModel": ({}, {"encoder_hidden_states": r(B, 16, WIDE)}),
        "OmniGenTransformer2DModel": ({"pad_token_id": 0, "rope_scaling": {"short_factor": [1] * 48,
            "long_factor": [1] * 48}}, {"input_ids": torch.randint(WIDE, (B, TEXT)), "input_img_latents": [],
            "input_image_sizes": {}, "attention_mask": torch.ones(B, 25, 25),
            "position_ids": torch.arange(25).expand(B, -1)}),
        "QwenImage21Transformer2DModel": ({}, {"img_shapes": [[(1, 4, 4)]] * B,
            "img_mask": (torch.arange(TEXT + 4) >= TEXT).expand(B, -1)}),
        "WanAnimateTransformer3DModel": ({"motion_encoder_size": 16, "motion_encoder_channel_sizes": {"4": 16,
            "8": 16, "16": 16}}, {"pose_hidden_states": r(B, 16, 2, 8, 8),
            "face_pixel_values": r(B, 3, 5, 16, 16), "encoder_hidden_states_image": r(B, 4, WIDE)}),
        "ZImageTransformer2DModel": ({}, {"x": [r(16, 1, 8, 8)] * B, "t": torch.rand(B),
            "cap_feats": [r(TEXT, WIDE)] * B}),
    }  # fmt: skip


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in LEFT_OUT])
@torch.no_grad()
def test_optimize_adds_nothing_to_the_error_of_int8(name):
    model, inputs, expected = build(name, *special().get(name, ({}, {})))
    quantized = copy.deepcopy(model)
    km.optimize(model, linears=None)
    assert nrmse(result(model, inputs), expected) < 1e-4
    km.optimize(model)
    km.quantize(quantized)
    assert (
        0 < nrmse(result(model, inputs), expected) < min(0.1, 2 * nrmse(result(quantized, inputs), expected))
    )
