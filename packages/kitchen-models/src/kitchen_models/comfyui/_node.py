"""The node that selects INT8 or Sol attention for a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kitchen_core._sdk import checks
from kitchen_models._attention import Router
from kitchen_models._attention_settings import Attention
from kitchen_models.comfyui._install import is_turned_off

_KINDS = ("int8", "sol")
_SLOT = "optimized_attention_override"
_INT8_FROM = 1024
_MOST_TOKENS = 1 << 20


def _override(
    dense: Attention, sparse: Attention | None, first_sigma: float, previous: Callable[..., Tensor] | None
) -> Callable[..., Tensor]:
    """What Kitchen does not take goes to the override that held the one slot, or to ComfyUI's attention."""
    dense_router, sparse_router = Router(dense), sparse and Router(sparse)

    def router(tokens: int, sigmas: Tensor | None) -> Router:
        # In this order, since reading the noise level waits for the GPU.
        if not sparse_router or tokens < sparse_router.settings.sparse_from:
            return dense_router
        return dense_router if sigmas is not None and float(sigmas[0]) > first_sigma else sparse_router

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: object = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor | None:
        trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if trains or kwargs.get("low_precision_attention") is False:
            return None
        if not skip_reshape:
            head_dim = q.shape[-1] // heads
            if any(x.ndim != 3 or x.shape[-1] % head_dim for x in (q, k, v)):
                return None
            q, k, v = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            # ComfyUI's are (batch, queries, keys).
            mask = mask.unsqueeze(1)
        chosen = router(k.shape[-2], (kwargs.get("transformer_options") or {}).get("sigmas"))
        out = chosen.attend(
            q, k, v, mask, scale=kwargs.get("scale"), enable_gqa=kwargs.get("enable_gqa", False)
        )
        return out if out is None or skip_output_reshape else out.transpose(1, 2).flatten(2)

    def override(default: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        out = attend(*args, **kwargs) if len(args) >= 3 else None
        if out is not None:
            return out
        return previous(default, *args, **kwargs) if previous else default(*args, **kwargs)

    return override


def _number(default: float, low: float, high: float, step: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    limits = {"default": default, "min": low, "max": high, "step": step, "tooltip": tooltip}
    return "INT" if isinstance(default, int) else "FLOAT", limits


class KitchenAttention:
    """A ComfyUI node: MODEL in, MODEL out. Saved workflows hold its inputs by position, so only append."""

    DESCRIPTION = "Runs the model's attention on Kitchen's kernels: dense INT8, or sparse Sol-Attn."
    CATEGORY = "advanced/model"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple[Any, ...]]]:
        exact = "sol: conditioning tokens that stay exact. N is the first N, and -N the last."
        return {
            "required": {"model": ("MODEL",), "attention": (list(_KINDS),)},
            "optional": {
                "tau": _number(1.0, -4.0, 4.0, 0.05, "sol: larger is quicker and less exact."),
                "dense_fraction": _number(
                    0.2, 0.0, 1.0, 0.01, "sol: this first part of sampling stays dense."
                ),
                "exact_tokens": _number(0, -_MOST_TOKENS, _MOST_TOKENS, 1, exact),
                "token_aug": _number(0, 0, 256, 64, "sol: single keys to attend exactly, beyond the blocks."),
                "sparse_from": _number(
                    Attention.sparse_from, 0, _MOST_TOKENS, 1, "sol: fewer keys stay dense."
                ),
                "int8_from": _number(_INT8_FROM, 0, _MOST_TOKENS, 1, "Fewer keys stay with ComfyUI."),
            },
        }

    def patch(
        self,
        model: Any,
        attention: str,
        tau: float = 1.0,
        dense_fraction: float = 0.2,
        exact_tokens: int = 0,
        token_aug: int = 0,
        sparse_from: int = Attention.sparse_from,
        int8_from: int = _INT8_FROM,
    ) -> tuple[Any]:
        checks.one_of("KitchenAttention", "attention", attention, _KINDS)
        if not 0 <= dense_fraction <= 1:
            checks.refuse("KitchenAttention", "dense_fraction", repr(dense_fraction), "from 0 to 1")
        if is_turned_off():
            return (model,)
        sparse, first_sigma = None, 0.0
        if attention == "sol":
            exact = slice(exact_tokens) if exact_tokens >= 0 else slice(exact_tokens, None)
            sparse = Attention(
                tau=tau, exact_tokens=exact, token_aug=token_aug, sparse_from=sparse_from, int8_from=int8_from
            )
            first_sigma = float(model.get_model_object("model_sampling").percent_to_sigma(dense_fraction))
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        options[_SLOT] = _override(Attention(int8_from=int8_from), sparse, first_sigma, options.get(_SLOT))
        return (model,)
