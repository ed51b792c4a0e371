"""Wan's transformer: fused AdaLN and RoPE."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_models._diffusers.override import Change, Fusion, Options, stock_forward


def _fuse_block(block: Any, _options: Options) -> Iterator[Change]:
    has_rope = type(block.attn1.processor) is WanAttnProcessor
    yield Change(block, _block, note="fused AdaLN and RoPE" if has_rope else "fused AdaLN")
    yield Change(block.attn1, _self_attention)
    if type(block.norm2) is FP32LayerNorm:
        yield Change(block.norm2, _layer_norm)


def _layer_norm(norm: nn.LayerNorm, inputs: Tensor) -> Tensor:
    return ck.adaln(inputs, norm.weight.float() - 1, norm.bias, norm.eps)


def _block(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    # Six vectors for each batch item, or in Wan 2.2 for each token.
    modulation = block.scale_shift_table + (temb if temb.ndim == 4 else temb[:, None]).float()
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.unbind(2)
    x = hidden_states
    attended = block.attn1(ck.adaln(x, scale, shift, block.norm1.eps), None, None, rotary_emb)
    x = torch.addcmul(x, attended, gate.to(x.dtype))
    x = x + block.attn2(block.norm2(x), encoder_hidden_states, None, None)
    mixed = block.ffn(ck.adaln(x, mlp_scale, mlp_shift, block.norm3.eps))
    return torch.addcmul(x, mixed, mlp_gate.to(x.dtype))


def _self_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
    **more: Any,
) -> Tensor:
    """Applies RoPE in one pass. The processor stays, since diffusers' hooks look up its class."""
    stock = attn.processor
    if type(stock) is not WanAttnProcessor or encoder_hidden_states is not None or rotary_emb is None or more:
        return stock_forward(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb, **more)
    if attn.fused_projections:
        q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
    else:
        q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
    q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
    # The tables hold each angle twice.
    cos, sin = (table[..., ::2].float() for table in rotary_emb)
    q, k = ck.apply_rope(q, k, torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2)))
    out = dispatch_attention_fn(
        q, k, v, attention_mask, backend=stock._attention_backend, parallel_config=stock._parallel_config
    )
    return attn.to_out[1](attn.to_out[0](out.flatten(2).type_as(q)))


FUSIONS: dict[type, Fusion] = {WanTransformerBlock: _fuse_block}
