"""LTX-Video's transformer."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx import LTXVideoTransformerBlock
from torch import Tensor

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, rotation, tokens, twin
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import plain
from kitchen_models._steps.project import project


def _cross_attention(
    router: Router | None, attn: Any, x: Tensor, context: Tensor, mask: Tensor | None
) -> Tensor:
    q = steps.with_norm(attn, attn.norm_q, project(attn.to_q, plain(x)))
    text = plain(context)
    k, v = steps.with_norm(attn, attn.norm_k, project(attn.to_k, text)), project(attn.to_v, text)
    return steps.attend(router, attn, q, k, v, None if mask is None else mask[:, None])


def _block(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor | None:
    x, context, mask, first = hidden_states, encoder_hidden_states, encoder_attention_mask, block.attn1
    tables = steps.tables_of(image_rotary_emb, x)
    if not (steps.fits(first, tables) and steps.is_key_bias(mask, context)):
        return None
    modulation = block.scale_shift_table.to(temb.device) + temb.reshape(len(x), temb.shape[1], 6, -1)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.unbind(2)
    stream = steps.own_stream(first, steps.normed(block.norm1, x, scale, shift), tables)
    x = project(first.to_out[0], plain(steps.self_attention(router, first, stream)), x, gate)
    x = project(block.attn2.to_out[0], plain(_cross_attention(router, block.attn2, x, context, mask)), x)
    return steps.feed_forward(block.ff, steps.normed(block.norm2, x, mlp_scale, mlp_shift), x, mlp_gate)


def twins() -> Iterator[Twin]:
    inputs = tokens(5), tokens(3, 8), torch.randn(2, 5, 6 * 32), rotation(2, 5, 32), torch.randn(2, 1, 3)
    yield twin(LTXVideoTransformerBlock(32, 2, 16, 8), *inputs)


FUSIONS: dict[type, Fusion] = {LTXVideoTransformerBlock: block_fusion(_block, twins)}
