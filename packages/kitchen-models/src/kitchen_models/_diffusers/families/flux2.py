"""Flux 2."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock, Flux2TransformerBlock
from torch import Tensor

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, rotation, tokens, twin
from kitchen_models._diffusers.two_streams import Side, two_streams
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import Input, activated
from kitchen_models._steps.project import project


def _feed_forward(module: Any, x: Input, residual: Tensor, gate: Tensor) -> Tensor:
    return project(module.linear_out, activated(project(module.linear_in, x), "swiglu"), residual, gate)


def _double(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor] | None:
    tables = steps.tables_of(image_rotary_emb, hidden_states)
    if joint_attention_kwargs or not steps.fits(block.attn, tables):
        return None
    parts = block.norm1_context, block.norm2_context, block.ff_context
    text = Side(encoder_hidden_states, *parts, steps.chunked(temb_mod_txt, 6), tables)
    image = Side(hidden_states, block.norm1, block.norm2, block.ff, steps.chunked(temb_mod_img, 6))
    text_out, image_out = two_streams(router, block.attn, text, image, feed_forward=_feed_forward)
    return steps.clipped(text_out), image_out


def _single(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Any:
    x, tables, attn = hidden_states, steps.tables_of(image_rotary_emb, hidden_states), block.attn
    if joint_attention_kwargs or not steps.fits(attn, tables):
        return None
    if encoder_hidden_states is not None:
        x, text_seq_len = steps.joined(encoder_hidden_states, x), encoder_hidden_states.shape[1]
    shift, scale, gate = steps.chunked(temb_mod, 3)
    hidden = project(attn.to_qkv_mlp_proj, steps.normed(block.norm, x, scale, shift))
    qkv = list(hidden[..., : 3 * attn.inner_dim].chunk(3, -1))
    attended = steps.self_attention(router, attn, steps.Projected(qkv, attn.norm_q, attn.norm_k, tables))
    both = activated(hidden[..., 3 * attn.inner_dim :], "swiglu", lead=attended)
    del hidden, attended
    x = steps.clipped(project(attn.to_out, both, x, gate))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def twins() -> Iterator[Twin]:
    x, text, tables = tokens(5), tokens(3), rotation(8, 16)
    yield twin(Flux2TransformerBlock(32, 2, 16), x, text, *torch.randn(2, 2, 6 * 32), tables)
    yield twin(Flux2SingleTransformerBlock(32, 2, 16), x, text, torch.randn(2, 3 * 32), tables, None, True)


FUSIONS: dict[type, Fusion] = {
    Flux2TransformerBlock: block_fusion(_double, twins),
    Flux2SingleTransformerBlock: block_fusion(_single, twins),
}
