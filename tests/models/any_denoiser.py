"""Makes any denoiser class of diffusers small, and inputs for it, from the names in its two signatures."""

import inspect
import re

import torch

from models.tiny import diffusers, varied

CLASSES = [
    name
    for names in diffusers.models._import_structure.values()
    for name in names
    if re.search("Transformer|UNet|DiT", name) and not re.search("Vae|ControlNet", name)
]
B, TEXT, WIDE = 2, 8, 64
_HEADS = ("num_attention_heads", "n_heads", "num_heads", "dit_heads")
_WIDTHS = ("hidden_size", "dim", "embed_dim", "dit_dim")
_CHANNELS = ("in_channels", "io_channels", "latent_dim", "in_visual_dim")


def _defaults(function):
    return {name: p.default for name, p in list(inspect.signature(function).parameters.items())[1:]}


def small_config(kind):
    """Two heads of the usual size, one layer of each kind, and all else that is wide made narrow."""
    stock, config = _defaults(kind.__init__), {}
    if "block_out_channels" in stock:
        config = {
            "block_out_channels": (32, 64, 64, 64)[: len(stock["block_out_channels"])],
            "layers_per_block": 1,
        }
        config |= {"attention_head_dim": 8, "norm_num_groups": 4}
    heads = next((stock[name] for name in _HEADS if type(stock.get(name)) is int), None)
    width = next(
        (stock[name] for name in _WIDTHS if name in stock),
        (heads or 0) * (stock.get("attention_head_dim") or 0),
    )
    for name, value in stock.items():
        if type(value) is not int:
            continue
        if re.search("(layers|depth|_blocks)$", name):
            config[name] = min(value, 1)
        elif name.endswith("heads"):
            config[name] = 2
        elif (
            value == width
            and heads
            and (name in _WIDTHS or re.search("^(audio_)?cross_att|^caption_proj", name))
        ):
            config[name] = 2 * (stock.get("attention_head_dim") or width // heads)
        elif value > 256 and not re.search(
            "len|max|theta|base|rate|scale|sample|token|norm|image_size", name
        ):
            config[name] = WIDE
        elif name == "max_text_seq_length":
            config[name] = TEXT
        elif re.match("sample_(size|height|width)", name):
            config[name] = 8
    return {name: value for name, value in config.items() if name in stock}


def _by_name(axes):
    ones, positions = torch.ones(B, TEXT, dtype=torch.bool), torch.randint(4, (16, axes)).float()
    return {
        "timesteps?|r_timestep|timestep_ratio": torch.tensor([700.0, 200.0]),
        "encoder_(attention_)?mask(_2)?|text_embedding_mask(_t5)?": ones,
        "pooled_projections|pooled_embeds|proj_embedding|clip_text_pooled": torch.randn(B, WIDE),
        "original_size|target_size|crop_coords": torch.full((B, 2), 8.0),
        "img_ids": positions,
        "txt_ids": positions[:TEXT],
        "img_shapes": [(1, 4, 4)] * B,
    }


def candidates(model, config, given):
    """The latents in each layout that models use, with the text in each width."""
    names = list(_defaults(type(model).forward))
    c = next((config[name] for name in _CHANNELS if config.get(name)), 4)
    inputs = {
        name: x
        for name in names
        for pattern, x in _by_name(len(config.get("axes_dims_rope") or "thw")).items()
        if re.fullmatch(pattern, name)
    }
    if config.get("guidance_embeds") is True and "guidance" in names:
        inputs["guidance"] = torch.tensor([3.0, 4.0])
    for shape in ((c, 3, 8, 8), (c, 8, 8), (16, c), (3, c, 8, 8), (c, 16)):
        for width in {WIDE, config.get("cross_attention_dim") or WIDE}:
            text = (
                {"encoder_hidden_states": torch.randn(B, TEXT, width)}
                if "encoder_hidden_states" in names
                else {}
            )
            yield inputs | {names[0]: torch.randn(B, *shape)} | text | given


def result(model, inputs):
    out = model(**inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    return torch.cat([part.flatten() for part in out])


@torch.no_grad()
def build(name, config, given):
    """The model, inputs that it takes, and its result."""
    kind = getattr(diffusers.models, name)
    model = varied(kind(**(config := small_config(kind) | config)))
    # Some start with an output layer of zeros.
    for parameter in model.parameters():
        if not parameter.any() or not parameter.abs().max() < 100:
            parameter.normal_(0, 0.1)
    errors = []
    for inputs in candidates(model, _defaults(kind.__init__) | config, given):
        try:
            return model, inputs, result(model, inputs)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    raise AssertionError("\n".join(dict.fromkeys(errors)))
