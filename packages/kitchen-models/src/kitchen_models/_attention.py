"""Sends a model's calls of `scaled_dot_product_attention` to Kitchen's attention."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import kitchen_core as ck
from kitchen_core._sdk import (
    BLOCK,
    FLOATS,
    MAX_EXACT_HEAD_DIM,
    MAX_HEAD_DIM,
    ceil_div,
    int8_attention_like_q,
    int8_attention_pays,
    torch_private,
    torch_wins,
    worth_calling,
)
from kitchen_models._attention_settings import DENSE, EXACT, Attention, Choice

_ATEN = torch.ops.aten.scaled_dot_product_attention
_PYTORCHS = (torch_private.native_attention, _ATEN, _ATEN.default)


class Router:
    """An `Attention`, and how far the generation has come. A pipeline's denoisers share one."""

    def __init__(self, settings: Attention) -> None:
        self.settings = settings
        # The settings' `layers`, by module.
        self.schedule: dict[Hashable, Sequence[Choice]] = {}
        self.restart()

    def restart(self) -> None:
        """The next timestep is the first of a generation."""
        self.early = self.settings.dense_steps > 0
        self.phase, self._step, self._time, self._direction = 0, 0, math.nan, 0.0

    def note_timestep(self, time: float) -> None:
        """A repeat is the same step, as in guidance. Time runs one way, so a turn starts a new generation."""
        change = time - self._time
        if math.isnan(change) or change * self._direction < 0:
            self._step, self._direction = 0, 0.0
        elif change:
            self._step, self._direction = self._step + 1, change
        self._time, self.phase = time, self.settings.phase_at(time)
        self.early = self._step < self.settings.dense_steps

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        *,
        layer: Hashable = None,
    ) -> Tensor | None:
        """PyTorch's signature, and the module that calls. None leaves the call to PyTorch."""
        if dropout_p or not is_plain(query, key, value, enable_gqa):
            return None
        place, dtype, q, k, v = query.device, query.dtype, query, key, value
        if torch.is_autocast_enabled(place.type):
            dtype = torch.get_autocast_dtype(place.type)
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        elif not dtype == key.dtype == value.dtype:
            return None
        settings = self.settings
        quantizable = not is_causal and query.shape[3] <= MAX_HEAD_DIM
        choice: Choice = DENSE
        if (settings.tau is not None or self.schedule) and may_be_sparse(
            settings, q, k, attn_mask, is_causal
        ):
            choice = (
                self.schedule.get(layer, [DENSE] * settings.phases)[self.phase]
                if settings.tau is None
                else settings.tau
            )
        if not isinstance(choice, str) and not self.early and worth_calling("sol_attn", place):
            return sparse(settings, choice, q, k, v, attn_mask, scale)
        if (
            quantizable
            and choice != EXACT
            and self._is_for_int8(q, k, v)
            and worth_calling("int8_attention", place)
        ):
            return int8_attention_like_q(q, k, v, scale, attn_mask)
        # On NVIDIA GPUs PyTorch's fused attention takes a mask faster than ours.
        is_slower = attn_mask is not None and query.is_cuda and not torch.version.hip
        if dtype == torch.float32 or (is_slower and quantizable) or not worth_calling("attention", place):
            return None
        if torch_wins("attention", q, k, v, scale, attn_mask, is_causal, False):
            return None
        return ck.attention(q, k, v, scale=scale, attn_mask=attn_mask, is_causal=is_causal)

    def _is_for_int8(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        least = self.settings.int8_from
        return (
            int8_attention_pays(q, k, v)
            if isinstance(least, str)
            else least is not None and k.shape[2] >= least
        )


def may_be_sparse(settings: Attention, q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    keys = k.shape[2]
    return (
        not is_causal
        and q.shape[3] <= MAX_HEAD_DIM
        and settings.sparse_from <= keys == q.shape[2]
        and (mask is None or _masks_keys_only(mask, keys))
    )


def sparse(
    settings: Attention, tau: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    if (repeats := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    sinks = sink_blocks(settings.exact_tokens, q.shape[2])
    bias = None if mask is None else mask.reshape(-1, q.shape[2])
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return ck.sol_attn(q, k, v, tau, scale, sinks, sinks, bias, token_aug=settings.token_aug).transpose(1, 2)


class Routing(TorchFunctionMode):
    """Within it, this thread's attention goes through the router."""

    def __init__(self, router: Router, layer: Hashable = None) -> None:
        super().__init__()
        self.router, self.layer = router, layer
        self.reached = False

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PYTORCHS:
            self.reached = True
            out = self.router.attend(*args, **kwargs, layer=self.layer)
            if out is not None:
                return out
        # The compiler cannot trace this one method from inside a mode.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)


def is_plain(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    return (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.dtype in FLOATS
        and not q.is_meta
        and q.numel() > 0
        and k.numel() > 0
        and q.shape[0] == k.shape[0]
        and q.shape[3] == k.shape[3] <= MAX_EXACT_HEAD_DIM
        and (q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1])
    )


def _masks_keys_only(mask: Tensor, keys: int) -> bool:
    return mask.shape[-1:] == (keys,) and all(extent == 1 for extent in mask.shape[-3:-1])


def sink_blocks(tokens: slice | None, length: int) -> tuple[int, int] | None:
    """The blocks that hold any of the tokens."""
    if tokens is None:
        return None
    start, stop = (
        default if end is None else max(0, length + end) if end < 0 else min(end, length)
        for end, default in ((tokens.start, 0), (tokens.stop, length))
    )
    return (start // BLOCK, ceil_div(stop, BLOCK)) if start < stop else None
