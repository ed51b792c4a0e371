"""The steps that transformer families wire together. Activations are (B, L, width).

1. `normed` is a norm and its modulation, which happen inside the next layer's quantizer.
2. `self_attention` quantizes each stream once for Q, K and V, and norms, rotates and joins them in one pass.
3. `project` puts the gate and the residual in a GEMM's epilogue.
4. `feed_forward` activates inside its second layer's quantizer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.activations import GEGLU, GELU, SwiGLU
from torch import Tensor, nn
from torch.nn import functional

from kitchen_core._sdk import Activation, Stream, ceil_div, rope_tokens, takes_tokens
from kitchen_models._attention import Router
from kitchen_models._diffusers.override import has_foreign_forward
from kitchen_models._diffusers.wiring import parameters_of
from kitchen_models._input import Input, activated, of_tokens
from kitchen_models._linear import is_watched
from kitchen_models._steps.project import project

_LARGEST_FP16 = 65504
_MOST_HIDDEN = 1 << 28
# The tables of a `Stream`: none, (cos, sin), or one of complex numbers.
Tables = tuple[Tensor, ...]


def eps_of(norm: Any, x: Tensor) -> float:
    return torch.finfo(x.dtype).eps if norm.eps is None else norm.eps


def normed(norm: nn.Module, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Input:
    """norm(x) * (1 + scale) + shift, for a LayerNorm or an RMS norm."""
    weight, bias = parameters_of(norm)
    if bias is not None:
        bias = bias if scale is None else bias * (1 + scale.float())
        shift = bias if shift is None else shift + bias
    kind = "layer_norm" if isinstance(norm, nn.LayerNorm) else "rms_norm"
    return Input(Activation(x, kind, weight, eps_of(norm, x), scale, 1, shift))


def chunked(modulation: Tensor, count: int) -> tuple[Tensor, ...]:
    """Equal parts of its last axis, which broadcast over tokens."""
    return (modulation[:, None] if modulation.ndim == 2 else modulation).chunk(count, -1)


def tables_of(rotation: Any, x: Tensor) -> Tables:
    """From None, a pair (cos, sin) with a column for each channel, or a complex tensor."""
    if rotation is None:
        return ()
    tables = (torch.view_as_real(rotation).flatten(-2),) if isinstance(rotation, Tensor) else rotation
    return tuple(
        table.to(x.device, torch.float32 if table.dtype == torch.float64 else None) for table in tables
    )


def fits(attn: Any, tables: Tables = (), split_half: bool = False) -> bool:
    """Whether `self_attention` and `with_norm` take this module's heads, and these tables."""
    rotated = tables[0].shape[-1] if tables else 0
    return takes_tokens(attn.inner_dim, attn.inner_dim // attn.heads, rotated, split_half)


class Projected(NamedTuple):
    """One stream of tokens on its way to attention."""

    qkv: list[Tensor]
    norm_q: nn.Module | None
    norm_k: nn.Module | None
    tables: Tables


def own_stream(attn: Any, x: Input, tables: Tables = ()) -> Projected:
    if getattr(attn, "fused_projections", False):
        qkv = list(project(attn.to_qkv, x).chunk(3, -1))
    else:
        qkv = [project(layer, x) for layer in (attn.to_q, attn.to_k, attn.to_v)]
    return Projected(qkv, attn.norm_q, attn.norm_k, tables)


def added_stream(attn: Any, x: Input, tables: Tables = ()) -> Projected:
    if getattr(attn, "fused_projections", False):
        qkv = list(project(attn.to_added_qkv, x).chunk(3, -1))
    else:
        qkv = [project(layer, x) for layer in (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)]
    return Projected(qkv, attn.norm_added_q, attn.norm_added_k, tables)


def keys_and_values(attn: Any, context: Input) -> list[Tensor]:
    if getattr(attn, "fused_projections", False):
        return list(project(attn.to_kv, context).chunk(2, -1))
    return [project(attn.to_k, context), project(attn.to_v, context)]


def with_norm(attn: Any, norm: nn.Module | None, x: Tensor) -> Tensor:
    """For the Q or K of a cross-attention."""
    return _prepared(attn, [(x, norm, ())], False)


def _prepared(attn: Any, streams: Sequence[tuple[Tensor, Any, Tables]], split_half: bool) -> Tensor:
    x, norm, tables = streams[0]
    if len(streams) == 1 and norm is None and not tables:
        return x
    joined = [
        Stream(x, None if norm is None else _weight_of(norm, x), *tables) for x, norm, tables in streams
    ]
    return rope_tokens(
        joined, attn.inner_dim // attn.heads, 0.0 if norm is None else eps_of(norm, x), split_half
    )


def _weight_of(norm: Any, x: Tensor) -> Tensor:
    weight = parameters_of(norm)[0]
    return x.new_ones(getattr(norm, "normalized_shape", None) or norm.dim) if weight is None else weight


def self_attention(
    router: Router | None,
    attn: Any,
    *streams: Projected,
    mask: Tensor | None = None,
    split_half: bool = False,
) -> Tensor:
    """Over the streams end to end. A second one with no tables goes on in the first's. It uses them up."""
    q = _prepared(attn, [(s.qkv.pop(0), s.norm_q, s.tables) for s in streams], split_half)
    k = _prepared(attn, [(s.qkv.pop(0), s.norm_k, s.tables) for s in streams], split_half)
    v = _prepared(attn, [(s.qkv.pop(0), None, ()) for s in streams], split_half)
    return attend(router, attn, q, k, v, mask)


def attend(
    router: Router | None, attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    head_dim = attn.inner_dim // attn.heads
    q, k, v = (x.view(*x.shape[:2], -1, head_dim).transpose(1, 2) for x in (q, k, v))
    out = router.attend(q, k, v, mask, layer=attn) if router else None
    if out is None:
        out = functional.scaled_dot_product_attention(q, k, v, mask)
    return out.transpose(1, 2).flatten(2)


def is_key_bias(mask: Tensor | None, keys: Tensor) -> bool:
    """Whether it is None or (B, 1 or L, keys), so that diffusers would only repeat it for each head."""
    return mask is None or (mask.ndim == 3 and (len(mask), mask.shape[2]) == keys.shape[:2])


def can_activate(first: Any) -> bool:
    """For the first module of diffusers' FeedForward."""
    return type(first) in (GEGLU, SwiGLU) or (type(first) is GELU and first.approximate == "tanh")


def _activated(first: Any, hidden: Tensor) -> Input:
    if type(first) is GELU:
        return activated(hidden, "gelu_tanh")
    value, gate = hidden.chunk(2, -1)
    return activated(gate, "geglu" if type(first) is GEGLU else "swiglu", value)


def _parts(first: Any, last: Any, x: Input) -> int:
    """The hidden values are a block's peak. An offloaded layer would be fetched again for each part."""
    if torch.compiler.is_compiling() or len(x.shape) < 2:
        return 1
    parts = ceil_div(x.shape[:-1].numel() * getattr(first, "out_features", 0), _MOST_HIDDEN)
    if parts < 2 or any(
        has_foreign_forward(part) or is_watched(part) for layer in (first, last) for part in layer.modules()
    ):
        return 1
    return min(parts, x.shape[-2])


def feed_forward(module: Any, x: Input, residual: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """diffusers' FeedForward, without its dropouts. A long video's goes through in parts."""
    first, _, last, *_ = module.net
    if (parts := _parts(first.proj, last, x)) > 1:
        length = ceil_div(x.shape[-2], parts)
        results = []
        for start in range(0, x.shape[-2], length):
            some = slice(start, start + length)
            terms = (None if term is None else of_tokens(term, some) for term in (residual, gate))
            results.append(project(last, _activated(first, project(first.proj, x.tokens(some))), *terms))
        return torch.cat(results, -2)
    hidden = _activated(first, project(first.proj, x))
    del x
    return project(last, hidden, residual, gate)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Their tokens end to end. What the block before has just split is not copied."""
    if not torch.compiler.is_compiling() and _are_adjacent(first, second):
        return first.as_strided(
            (len(first), first.shape[1] + second.shape[1], first.shape[2]), first.stride()
        )
    return torch.cat((first, second), 1)


def _are_adjacent(first: Tensor, second: Tensor) -> bool:
    return (
        type(first) is type(second) is Tensor
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and (first.dtype, first.stride(), first.shape[::2])
        == (second.dtype, second.stride(), second.shape[::2])
        and second.storage_offset() == first.storage_offset() + first.shape[1] * first.stride(1)
    )


def clipped(x: Tensor) -> Tensor:
    """As some families do to a result in fp16."""
    return x.clamp(-_LARGEST_FP16, _LARGEST_FP16) if x.dtype == torch.float16 else x
