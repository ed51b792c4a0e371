"""Sends a model's calls of `scaled_dot_product_attention` to Kitchen's attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import kitchen_core as ck
from kitchen_core._sdk import (
    BLOCK,
    FLOATS,
    MAX_EXACT_HEAD_DIM,
    MAX_HEAD_DIM,
    TOKEN_BUDGETS,
    ceil_div,
    checks,
    int8_attention_like_q,
    int8_attention_pays,
    torch_private,
    torch_wins,
    worth_calling,
)

_ATEN = torch.ops.aten.scaled_dot_product_attention
_PYTORCHS = (torch_private.native_attention, _ATEN, _ATEN.default)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Which attention a model uses. Short calls are exact and long ones INT8, or with a `tau` sparse."""

    # Sol-Attn's threshold. Larger is quicker and less exact.
    tau: float | None = None
    # The first steps of each generation, which lay out the picture, stay dense.
    dense_steps: int = 0
    # Conditioning tokens, which attend and are attended exactly: slice(512), or slice(-512, None) at the end.
    exact_tokens: slice | None = None
    token_aug: int = 0
    # Calls with fewer keys stay dense.
    sparse_from: int = 12288
    # Dense calls with fewer keys, or all of them with None, are exact, in 16 bits.
    # "auto" is from where INT8 is the quicker on the GPU at hand.
    int8_from: int | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        if self.tau is not None:
            checks.finite("Attention", "tau", self.tau)
        if self.int8_from not in (None, "auto") and (type(self.int8_from) is not int or self.int8_from < 0):
            checks.refuse(
                "Attention", "int8_from", repr(self.int8_from), "an integer of at least 0, 'auto' or None"
            )
        for name in ("dense_steps", "sparse_from"):
            if type(value := getattr(self, name)) is not int or value < 0:
                checks.refuse("Attention", name, repr(value), "an integer of at least 0")
        checks.one_of("Attention", "token_aug", self.token_aug, TOKEN_BUDGETS)
        tokens = self.exact_tokens
        if tokens is not None and not (
            isinstance(tokens, slice)
            and tokens.step in (None, 1)
            and all(end is None or type(end) is int for end in (tokens.start, tokens.stop))
        ):
            checks.refuse("Attention", "exact_tokens", repr(tokens), "a slice of integers, with no step")
        for name in ("dense_steps", "exact_tokens", "token_aug") if self.tau is None else ():
            if value := getattr(self, name):
                checks.refuse("Attention", name, repr(value), "left out unless there is a tau")


class Router:
    """An `Attention`, and how far the generation has come. A pipeline's denoisers share one."""

    def __init__(self, settings: Attention) -> None:
        self.settings = settings
        self.restart()

    def restart(self) -> None:
        """The next timestep is the first of a generation."""
        self.early = self.settings.dense_steps > 0
        self._step, self._time, self._direction = 0, math.nan, 0.0

    def note_timestep(self, time: float) -> None:
        """A repeat is the same step, as in guidance. Time runs one way, so a turn starts a new generation."""
        change = time - self._time
        if math.isnan(change) or change * self._direction < 0:
            self._step, self._direction = 0, 0.0
        elif change:
            self._step, self._direction = self._step + 1, change
        self._time = time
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
    ) -> Tensor | None:
        """PyTorch's signature. None leaves the call to PyTorch."""
        if dropout_p or not _is_plain(query, key, value, enable_gqa):
            return None
        place, dtype, q, k, v = query.device, query.dtype, query, key, value
        if torch.is_autocast_enabled(place.type):
            dtype = torch.get_autocast_dtype(place.type)
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        elif not dtype == key.dtype == value.dtype:
            return None
        settings, keys = self.settings, key.shape[2]
        quantizable = not is_causal and query.shape[3] <= MAX_HEAD_DIM
        if (
            quantizable
            and settings.tau is not None
            and not self.early
            and keys >= settings.sparse_from
            and keys == query.shape[2]
            and (attn_mask is None or _masks_keys_only(attn_mask, keys))
            and worth_calling("sol_attn", place)
        ):
            return self._sparse(q, k, v, attn_mask, scale)
        if quantizable and self._is_for_int8(q, k, v) and worth_calling("int8_attention", place):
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

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        settings, tokens = self.settings, q.shape[2]
        assert settings.tau is not None
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        sinks = _blocks(settings.exact_tokens, tokens)
        bias = None if mask is None else mask.reshape(-1, tokens)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = ck.sol_attn(q, k, v, settings.tau, scale, sinks, sinks, bias, token_aug=settings.token_aug)
        return out.transpose(1, 2)


class Routing(TorchFunctionMode):
    """Within it, this thread's attention goes through the router."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self.router = router
        self.reached = False

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PYTORCHS:
            self.reached = True
            out = self.router.attend(*args, **kwargs)
            if out is not None:
                return out
        # The compiler cannot trace this one method from inside a mode.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)


def _is_plain(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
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


def _blocks(tokens: slice | None, length: int) -> tuple[int, int] | None:
    """The blocks that hold any of the tokens."""
    if tokens is None:
        return None
    start, stop = (
        default if end is None else max(0, length + end) if end < 0 else min(end, length)
        for end, default in ((tokens.start, 0), (tokens.stop, length))
    )
    return (start // BLOCK, ceil_div(stop, BLOCK)) if start < stop else None
