"""A real ComfyUI on the CPU, which picks dtypes as on a Radeon and knows tiny models with random weights.

It detects most sizes from fixed tables, so a tiny file's are in its metadata. Import this after `start`.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.sd
import comfy.supported_models
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

TEXT = 32
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 2}
# By name: ComfyUI's class, its sizes, and the shapes of its latents.
MODELS = {
    "flux": (
        "Flux",
        {
            "image_model": "flux",
            "guidance_embed": True,
            "in_channels": 16,
            "out_channels": 16,
            "vec_in_dim": 768,
            "context_in_dim": TEXT,
            "hidden_size": 256,
            "mlp_ratio": 4.0,
            "num_heads": 2,
            "depth": 1,
            "depth_single_blocks": 1,
            "axes_dim": [16, 56, 56],
            "theta": 10000,
            "patch_size": 2,
            "qkv_bias": True,
            "txt_ids_dims": [],
        },
        [(1, 16, 16, 16)],
    ),
    "qwen-image": (
        "QwenImage",
        {"image_model": "qwen_image", "joint_attention_dim": TEXT, **_HEADS},
        [(1, 16, 1, 16, 16)],
    ),
    "z-image": (
        "ZImage",
        {
            "image_model": "lumina2",
            "in_channels": 16,
            "dim": 256,
            "n_layers": 2,
            "n_refiner_layers": 1,
            "n_heads": 2,
            "cap_feat_dim": TEXT,
            "qk_norm": True,
            "axes_dims": [32, 48, 48],
            "z_image_modulation": True,
            "time_scale": 1000.0,
            "pad_tokens_multiple": 32,
        },
        [(1, 16, 16, 16)],
    ),
    "sdxl": (
        "SDXL",
        {
            "use_checkpoint": False,
            "image_size": 32,
            "use_spatial_transformer": True,
            "legacy": False,
            "num_classes": "sequential",
            "adm_in_channels": 2816,
            "in_channels": 4,
            "out_channels": 4,
            "model_channels": 64,
            "num_res_blocks": [1, 1],
            "transformer_depth": [0, 1],
            "channel_mult": [1, 2],
            "transformer_depth_output": [0, 0, 1, 1],
            "transformer_depth_middle": 1,
            "use_linear_in_transformer": True,
            "context_dim": TEXT,
            "use_temporal_attention": False,
            "use_temporal_resblock": False,
        },
        [(1, 4, 16, 16)],
    ),
    "wan": (
        "WAN21_T2V",
        {
            "image_model": "wan2.1",
            "model_type": "t2v",
            "dim": 256,
            "ffn_dim": 512,
            "num_heads": 2,
            "num_layers": 2,
            "text_dim": TEXT,
        },
        [(1, 16, 2, 12, 12)],
    ),
    "ltx": (
        "LTXV",
        {"image_model": "ltxv", "cross_attention_dim": 256, "caption_channels": TEXT, **_HEADS},
        [(1, 128, 2, 6, 6)],
    ),
    "h3": (
        "MiniMaxH3",
        {
            "image_model": "minimax_h3",
            "hidden_size": 256,
            "token_refiner_num_layers": 1,
            "ffn_hidden_size": 512,
            "text_dim": TEXT,
            "time_embed_hidden_size": 256,
            "time_embed_dim": 128,
            **_HEADS,
        },
        [(1, 24, 2, 12, 12), (1, 32, 2, 4)],
    ),
}


def _config(name):
    kind, sizes, _ = MODELS[name]
    return getattr(comfy.supported_models, kind)(sizes)


comfy.model_detection.detect_unet_config = lambda _state, _prefix, metadata=None: (metadata or {}).get(
    "tiny", "flux"
)
comfy.model_detection.model_config_from_unet_config = lambda name, *_, **__: _config(name)
comfy.model_management.should_use_bf16 = lambda *_, **__: True


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_gain = name.endswith(("weight", "scale", "gamma")) and tensor.squeeze().ndim == 1
        is_filter = name.endswith("weight") and not is_gain
        tensor.copy_(
            1 + noise / 10 if is_gain else noise * tensor[0].numel() ** -0.5 if is_filter else noise / 10
        )
    return module


def weights(name, dtype=torch.bfloat16):
    config = _config(name)
    config.set_inference_dtype(torch.float32, None)
    state = randomized(config.get_model({}).diffusion_model).state_dict()
    return {key: tensor.to(dtype) for key, tensor in state.items()}


def save(state, name, path):
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, path, {"tiny": name})
    return path


def lora(state, rank=4, strength=0.5):
    """For every matrix of the repeated blocks."""
    generator, adapters = torch.Generator().manual_seed(1), {}
    for key, weight in state.items():
        if (
            weight.ndim == 2
            and key.endswith(".weight")
            and any(part.isdigit() for part in key.split(".")[1:2])
        ):
            stem, (rows, columns) = f"diffusion_model.{key.removesuffix('.weight')}", weight.shape
            adapters[f"{stem}.lora_down.weight"] = (
                torch.randn(rank, columns, generator=generator) * columns**-0.5
            )
            adapters[f"{stem}.lora_up.weight"] = (
                torch.randn(rows, rank, generator=generator) * strength * rank**-0.5
            )
    return {key: tensor.bfloat16() for key, tensor in adapters.items()}


def with_lora(model, adapters):
    return comfy.sd.load_lora_for_models(model, None, adapters, 1.0, 0)[0]


def conditioning(**more):
    generator = torch.Generator().manual_seed(2)
    text, pooled = (torch.randn(shape, generator=generator) for shape in ((1, 8, TEXT), (1, 1280)))
    # Flux multiplies its guidance by 1000 in the model's dtype. For 4 that is exact in bf16.
    return [[text, {"pooled_output": pooled, "guidance": 4.0, **more}]]


@contextmanager
def offloading(on):
    """As if the GPU had no room for any layer."""
    load = comfy.model_patcher.ModelPatcher.load

    def load_none(patcher, device_to=None, **_):
        return load(patcher, device_to, lowvram_model_memory=1)

    with mock.patch.object(comfy.model_patcher.ModelPatcher, "load", load_none if on else load):
        yield


def sample(model, name, steps=2, **conditions):
    latents = [torch.zeros(shape) for shape in MODELS[name][2]]
    latent = latents[0] if len(latents) == 1 else comfy.nested_tensor.NestedTensor(latents)
    prompt = conditioning(**{"attention_mask": torch.ones(1, 8).long()} if name == "ltx" else conditions)
    out = comfy.sample.sample(
        model, comfy.sample.prepare_noise(latent, 0), steps, 1.0, "euler", "simple", prompt, prompt, latent,
        disable_pbar=True, seed=0,
    )  # fmt: skip
    comfy.model_management.unload_all_models()
    return torch.cat([part.flatten() for part in (out.unbind() if out.is_nested else [out])])


class TorchWork(TorchDispatchMode):
    """Counts the operations of PyTorch's own products, by op. It knows nothing of Kitchen's tally."""

    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(type(x).__name__ == "QuantizedTensor" for x in tree_leaves(args)):
            return NotImplemented
        if func.namespace == "aten" and func.overloadpacket not in flop_registry:
            with self:
                if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        out = func(*args, **kwargs)
        if func.overloadpacket in flop_registry:
            self.work[func.__name__] += flop_registry[func.overloadpacket](*args, **kwargs, out_val=out)
        elif "scaled_dot_product" in func.__name__:
            self.work[func.__name__] += 4 * args[0].numel() * args[1].shape[2]
        return out
