"""diffusers' shared blocks: the transformer block of Stable Diffusion's UNets, and the feed-forward."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from torch import Tensor, nn

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Change, Fusion, Options, has_foreign_forward, stock_forward
from kitchen_models._diffusers.twins import Twin, tokens, twin
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import Input, plain
from kitchen_models._linear import QuantizedLinear, is_watched
from kitchen_models._steps.project import project


def _attention(router: Router | None, attn: Any, x: Input, context: Input, mask: Tensor | None) -> Input:
    q, (k, v) = project(attn.to_q, x), steps.keys_and_values(attn, context)
    return plain(steps.attend(router, attn, q, k, v, None if mask is None else mask[:, None]))


def _block(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    cross_attention_kwargs: Any = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor | None:
    x, context = hidden_states, encoder_hidden_states
    if cross_attention_kwargs or block._chunk_size is not None or not isinstance(context, Tensor):
        return None
    if not (steps.is_key_bias(attention_mask, x) and steps.is_key_bias(encoder_attention_mask, context)):
        return None
    first, second = block.attn1, block.attn2
    normed = steps.normed(block.norm1, x)
    x = project(first.to_out[0], _attention(router, first, normed, normed, attention_mask), x)
    normed = steps.normed(block.norm2, x)
    x = project(
        second.to_out[0], _attention(router, second, normed, plain(context), encoder_attention_mask), x
    )
    return steps.feed_forward(block.ff, steps.normed(block.norm3, x), x)


def _fuse_feed_forward(module: Any, options: Options) -> Iterator[Change]:
    first, *rest = module.net
    if (
        steps.can_activate(first)
        and len(rest) in (2, 3)
        and all(type(part) is nn.Dropout and not part.p for part in rest[::2])
        and any(
            isinstance(part, QuantizedLinear) or part in options.to_quantize for part in rest[1].modules()
        )
    ):
        yield Change(module, _feed_forward, note="activation in the quantizer")


def _feed_forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    first = module.net[0]
    if is_watched(first) or has_foreign_forward(first):
        return stock_forward(module, hidden_states, *args, **kwargs)
    return steps.feed_forward(module, plain(hidden_states))


def twins() -> Iterator[Twin]:
    for activation in ("geglu", "gelu-approximate", "swiglu"):
        yield twin(FeedForward(8, activation_fn=activation), tokens(3, 8))
    block = BasicTransformerBlock(32, 2, 16, cross_attention_dim=8)
    yield twin(block, tokens(5), torch.randn(2, 1, 5), tokens(3, 8), torch.randn(2, 1, 3))


FUSIONS: dict[type, Fusion] = {
    BasicTransformerBlock: block_fusion(_block, twins),
    FeedForward: _fuse_feed_forward,
}
