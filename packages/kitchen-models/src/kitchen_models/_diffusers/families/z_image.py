"""Z-Image. A norm follows each branch, so its gate and residual join that norm and not a GEMM."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import Tensor

import kitchen_core as ck
from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._diffusers.override import Fusion
from kitchen_models._diffusers.twins import Twin, complex_rotation, tokens, twin
from kitchen_models._diffusers.wiring import block_fusion, parameters_of
from kitchen_models._input import activated, plain
from kitchen_models._steps.project import project


def _added(x: Tensor, norm: Any, branch: Tensor, gate: Tensor | None) -> Tensor:
    weight = parameters_of(norm)[0]
    assert weight is not None
    gate = torch.ones_like(weight) if gate is None else gate.tanh()
    return ck.rms_gated_residual(branch.to(x.dtype), weight, x, gate, norm.eps)


def _block(
    block: Any,
    router: Router | None,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor | None,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor | None:
    attn, mlp, tables = block.attention, block.feed_forward, steps.tables_of(freqs_cis, x)
    if noise_mask is not None or not steps.fits(attn, tables):
        return None
    scale, gate, mlp_scale, mlp_gate = (
        steps.chunked(block.adaLN_modulation(adaln_input), 4) if block.modulation else (None,) * 4
    )
    mask = attn_mask[:, None, None] if attn_mask is not None and attn_mask.ndim == 2 else attn_mask
    stream = steps.own_stream(attn, steps.normed(block.attention_norm1, x, scale), tables)
    branch = project(attn.to_out[0], plain(steps.self_attention(router, attn, stream, mask=mask)))
    x = _added(x, block.attention_norm2, branch, gate)
    normed = steps.normed(block.ffn_norm1, x, mlp_scale)
    del branch
    hidden = activated(project(mlp.w1, normed), "swiglu", project(mlp.w3, normed))
    del normed
    return _added(x, block.ffn_norm2, project(mlp.w2, hidden), mlp_gate)


def twins() -> Iterator[Twin]:
    mask, table = torch.arange(5) < torch.tensor([[5], [3]]), complex_rotation(2, 5, 8)
    for modulation in (True, False):
        block = ZImageTransformerBlock(0, 32, 2, 2, 1e-5, True, modulation)
        yield twin(block, tokens(5), mask, table, torch.randn(2, 32))


FUSIONS: dict[type, Fusion] = {ZImageTransformerBlock: block_fusion(_block, twins)}
