"""Wan's transformer."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, rotation, tokens, twin
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import Input, plain
from kitchen_models._steps.project import project

# Any tokens before these are a picture's.
_TEXT_TOKENS = 512


def _cross_attention(router: Router | None, attn: Any, x: Input, context: Tensor) -> Tensor:
    q = steps.with_norm(attn, attn.norm_q, project(attn.to_q, x))
    has_picture = attn.add_k_proj is not None
    k, v = steps.keys_and_values(attn, plain(context[:, -_TEXT_TOKENS:] if has_picture else context))
    out = steps.attend(router, attn, q, steps.with_norm(attn, attn.norm_k, k), v)
    if not has_picture:
        return out
    picture = plain(context[:, :-_TEXT_TOKENS])
    if attn.fused_projections:
        k, v = project(attn.to_added_kv, picture).chunk(2, -1)
    else:
        k, v = project(attn.add_k_proj, picture), project(attn.add_v_proj, picture)
    return out + steps.attend(router, attn, q, steps.with_norm(attn, attn.norm_added_k, k), v)


def _block(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> Tensor | None:
    x, context, first, second = hidden_states, encoder_hidden_states, block.attn1, block.attn2
    tables = tuple(table.squeeze(2) for table in steps.tables_of(rotary_emb, x))
    if not steps.fits(first, tables) or (second.add_k_proj is not None and context.shape[1] <= _TEXT_TOKENS):
        return None

    def modulation(index: int) -> Tensor:
        """For each batch item, or in Wan 2.2 for each token, when all six at once would be large."""
        return (
            block.scale_shift_table[:, index] + temb[:, :, index].float() if temb.ndim == 4 else table[index]
        )

    table = () if temb.ndim == 4 else (block.scale_shift_table + temb.float()).chunk(6, 1)
    stream = steps.own_stream(first, steps.normed(block.norm1, x, modulation(1), modulation(0)), tables)
    x = project(first.to_out[0], plain(steps.self_attention(router, first, stream)), x, modulation(2))
    normed = plain(x) if type(block.norm2) is nn.Identity else steps.normed(block.norm2, x)
    x = project(second.to_out[0], plain(_cross_attention(router, second, normed, context)), x)
    del normed
    return steps.feed_forward(
        block.ffn, steps.normed(block.norm3, x, modulation(4), modulation(3)), x, modulation(5)
    )


def twins() -> Iterator[Twin]:
    x, tables = tokens(5), rotation(1, 5, 1, 16)
    yield twin(WanTransformerBlock(32, 16, 2), x, tokens(3), torch.randn(2, 6, 32), tables)
    yield twin(
        WanTransformerBlock(32, 16, 2, cross_attn_norm=True), x, tokens(3), torch.randn(2, 5, 6, 32), tables
    )
    with_picture = WanTransformerBlock(32, 16, 2, cross_attn_norm=True, added_kv_proj_dim=32)
    yield twin(with_picture, x, tokens(_TEXT_TOKENS + 2), torch.randn(2, 6, 32), tables)


FUSIONS: dict[type, Fusion] = {WanTransformerBlock: block_fusion(_block, twins)}
