"""The neighbourhood attention of LTX's diffusion decoder, for which diffusers masks the whole video."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders import ltx2_diffusion_decoder as stock
from torch import Tensor

import kitchen_core as ck
from kitchen_models._diffusers.override import Change, Fusion, Options, stock_forward
from kitchen_models._diffusers.twins import Twin

NOTE = "neighbourhood attention"


def _has_default_processor(attn: Any) -> bool:
    return type(attn.processor) is stock.LTX2VideoVaeNeighborhoodAttnProcessor


def _attend(attn: Any, hidden_states: Tensor, block_mask: Any = None) -> Tensor:
    if not _has_default_processor(attn) or (hidden_states.requires_grad and torch.is_grad_enabled()):
        return stock_forward(attn, hidden_states, block_mask)
    q, k, v = attn.project_qkv(hidden_states)
    # Under autocast the norms give fp32.
    out = ck.na3d(q.to(v.dtype), k.to(v.dtype), v, attn.kernel_size, scale=1.0)
    del q, k, v
    return attn.to_out[0](out.flatten(-2))


def _no_mask(attn: Any, hidden_states: Tensor) -> Any:
    """The default processor builds its own if it is called after all."""
    return None if _has_default_processor(attn) else type(attn).build_block_mask(attn, hidden_states)


def _fuse(attn: Any, _options: Options) -> Iterator[Change]:
    yield Change(attn, _attend, note=NOTE, methods={"build_block_mask": _no_mask}, has_own_attention=True)


def twins() -> Iterator[Twin]:
    attn, x = (
        stock.LTX2VideoVaeNeighborhoodAttention(32, (3, 2, 3), 16).float(),
        torch.randn(1, 4, 4, 5, 32).float(),
    )

    def run() -> Tensor:
        # PyTorch warns that FlexAttention is slow unless it is compiled.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return attn(x, attn.build_block_mask(x))

    yield Twin(attn, run)


FUSIONS: dict[type, Fusion] = {stock.LTX2VideoVaeNeighborhoodAttention: _fuse}
