"""Flux, and its ControlNets."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch import Tensor

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, rotation, tokens, twin
from kitchen_models._diffusers.two_streams import Side, two_streams
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import activated
from kitchen_models._steps.project import project


def _modulation(norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    return steps.chunked(norm.linear(norm.silu(temb)), count)


def _double(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor] | None:
    tables = steps.tables_of(image_rotary_emb, hidden_states)
    if joint_attention_kwargs or not steps.fits(block.attn, tables):
        return None
    first, own = block.norm1_context, block.norm1
    text = Side(
        encoder_hidden_states,
        first.norm,
        block.norm2_context,
        block.ff_context,
        _modulation(first, temb, 6),
        tables,
    )
    image = Side(hidden_states, own.norm, block.norm2, block.ff, _modulation(own, temb, 6))
    text_out, image_out = two_streams(router, block.attn, text, image)
    return steps.clipped(text_out), image_out


def _single(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor] | None:
    tables, attn = steps.tables_of(image_rotary_emb, hidden_states), block.attn
    if joint_attention_kwargs or not steps.fits(attn, tables):
        return None
    x, text = steps.joined(encoder_hidden_states, hidden_states), encoder_hidden_states.shape[1]
    shift, scale, gate = _modulation(block.norm, temb, 3)
    normed = steps.normed(block.norm.norm, x, scale, shift)
    attended = steps.self_attention(router, attn, steps.own_stream(attn, normed, tables))
    both = activated(project(block.proj_mlp, normed), "gelu_tanh", lead=attended)
    del normed, attended
    x = steps.clipped(project(block.proj_out, both, x, gate))
    return x[:, :text], x[:, text:]


def twins() -> Iterator[Twin]:
    for kind in (FluxTransformerBlock, FluxSingleTransformerBlock):
        yield twin(kind(32, 2, 16), tokens(5), tokens(3), torch.randn(2, 32), rotation(8, 16))


FUSIONS: dict[type, Fusion] = {
    FluxTransformerBlock: block_fusion(_double, twins),
    FluxSingleTransformerBlock: block_fusion(_single, twins),
}
