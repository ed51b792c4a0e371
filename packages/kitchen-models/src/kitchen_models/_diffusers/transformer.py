"""Fused steps for diffusers' transformers: GELU in any feed-forward, and Wan's norms and RoPE.

Weights are reached only by calling the module that owns them, which is when offloading brings them in.
"""

from typing import Any

import torch
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_models._diffusers.override import class_name, override, stock_forward
from kitchen_models._linear import QuantizedLinear


def fuse(module: Any) -> str | None:
    """Says what it fused, if anything."""
    name = class_name(module)
    if name == "FeedForward" and _is_gelu_mlp(module):
        override(module, _gelu_mlp)
        return "GELU in the quantizer"
    if name == "WanTransformerBlock":
        override(module, _wan_block)
        if class_name(module.norm2) == "FP32LayerNorm":
            override(module.norm2, _layer_norm)
        if class_name(module.attn1.processor) != "WanAttnProcessor":
            return "fused AdaLN"
        module.attn1.set_processor(WanSelfAttention(module.attn1.processor))
        return "fused AdaLN and RoPE"
    return None


def _is_gelu_mlp(module: Any) -> bool:
    first, *rest = module.net
    return (
        len(rest) == 2
        and class_name(first) == "GELU"
        and first.approximate == "tanh"
        and rest[0].p == 0
        and isinstance(rest[1], QuantizedLinear)
    )


def _gelu_mlp(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    first, _, last = module.net
    # An adapter around the last layer needs the activation itself.
    if not isinstance(last, QuantizedLinear):
        return stock_forward(module, hidden_states, *args, **kwargs)
    return last(first.proj(hidden_states), input_act="gelu_tanh")


def _layer_norm(norm: nn.LayerNorm, inputs: Tensor) -> Tensor:
    return ck.adaln(inputs, norm.weight.float() - 1, norm.bias, norm.eps)


def _wan_block(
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


class WanSelfAttention:
    """An attention processor that applies RoPE in one pass."""

    def __init__(self, stock: Any) -> None:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        self._dispatch = dispatch_attention_fn
        # diffusers sets these two on every processor that has them.
        self._attention_backend = stock._attention_backend
        self._parallel_config = stock._parallel_config

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
        # The tables hold each angle twice.
        cos, sin = (table[..., ::2].float() for table in rotary_emb)
        q, k = ck.apply_rope(q, k, torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2)))
        out = self._dispatch(
            q, k, v, attention_mask, backend=self._attention_backend, parallel_config=self._parallel_config
        )
        return attn.to_out[1](attn.to_out[0](out.flatten(2).type_as(q)))
