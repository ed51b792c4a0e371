"""MiniMax H3's transformer. Each token takes its modulation from a row of a small table."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock
from torch import Tensor

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, tokens, twin
from kitchen_models._diffusers.wiring import block_fusion
from kitchen_models._input import plain
from kitchen_models._linear import with_residual
from kitchen_models._steps.project import project


def _block(
    block: Any,
    router: Router | None,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Any,
    attention_mask: Tensor | None = None,
) -> Tensor | None:
    x, attn, tables = hidden_states, block.attn, steps.tables_of(rotary_emb, hidden_states)
    if not steps.fits(attn, tables, split_half=True):
        return None
    table = block.adaln_proj(temb)

    def rows(index: int) -> Tensor:
        """Each is as large as x, so none is made before it is needed."""
        return table[index].index_select(0, adaln_indices)

    stream = steps.own_stream(attn, steps.normed(block.norm1, x, rows(1), rows(0)), tables)
    attended = plain(steps.self_attention(router, attn, stream, mask=attention_mask, split_half=True))
    x = with_residual(project(attn.to_out[0], attended), x, rows(2))
    del attended
    return with_residual(
        steps.feed_forward(block.ff, steps.normed(block.norm2, x, rows(4), rows(3))), x, rows(5)
    )


def twins() -> Iterator[Twin]:
    angles = torch.randn(5, 8).repeat(1, 2)
    inputs = tokens(5), torch.randn(2, 8), torch.randint(6, (5,)), (angles.cos(), angles.sin())
    yield twin(MiniMaxH3TransformerBlock(32, 2, 32, 16, 8, 1e-5, 1e-5), *inputs)


FUSIONS: dict[type, Fusion] = {MiniMaxH3TransformerBlock: block_fusion(_block, twins)}
