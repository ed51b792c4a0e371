"""Qwen-Image, its editing models and its ControlNets."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor
from torch.nn import functional

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, complex_rotation, tokens, twin
from kitchen_models._diffusers.two_streams import Side, two_streams
from kitchen_models._diffusers.wiring import block_fusion


def _block(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor] | None:
    x, mask = hidden_states, encoder_hidden_states_mask
    image_tables, text_tables = (steps.tables_of(table, x) for table in image_rotary_emb or (None, None))
    if joint_attention_kwargs or not steps.fits(block.attn, image_tables):
        return None
    if mask is not None:
        if mask.dtype != torch.bool:
            return None
        mask = functional.pad(mask, (0, x.shape[1]), value=True)[:, None, None]
    modulation = block.img_mod(temb)
    if modulate_index is not None:
        # Tokens of the pictures that are edited have a timestep of their own.
        modulation = torch.where(modulate_index[..., None] == 0, *modulation[:, None].chunk(2))
    text_modulation = block.txt_mod(temb.chunk(2)[0] if getattr(block, "zero_cond_t", False) else temb)
    text_parts = block.txt_norm1, block.txt_norm2, block.txt_mlp
    text = Side(encoder_hidden_states, *text_parts, steps.chunked(text_modulation, 6), text_tables)
    image = Side(
        x, block.img_norm1, block.img_norm2, block.img_mlp, steps.chunked(modulation, 6), image_tables
    )
    text_out, image_out = two_streams(router, block.attn, text, image, mask)
    return steps.clipped(text_out), steps.clipped(image_out)


def twins() -> Iterator[Twin]:
    tables = tuple(complex_rotation(count, 8) for count in (5, 3))
    inputs = tokens(5), tokens(3), torch.tensor([[True, True, False], [True, False, False]])
    yield twin(QwenImageTransformerBlock(32, 2, 16), *inputs, torch.randn(2, 32), tables)
    editing = QwenImageTransformerBlock(32, 2, 16, zero_cond_t=True)
    yield twin(editing, *inputs, torch.randn(4, 32), tables, None, torch.randint(2, (2, 5)))


FUSIONS: dict[type, Fusion] = {QwenImageTransformerBlock: block_fusion(_block, twins)}
