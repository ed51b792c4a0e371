"""Exact attention: 16-bit operands, and a softmax in fp32."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base.torch_private import torch_is_watching
from kitchen_core._engine import dispatch
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.recorder import is_recording
from kitchen_core._engine.replay import replayed
from kitchen_core._engine.signature import signature
from kitchen_core._ops.attn.arguments import (
    INPUTS,
    check_inputs,
    new_lse,
    problem,
    strides_like,
    with_defaults,
)
from kitchen_core._ops.attn.exact_fused import attend_fused, torch_has_a_kernel
from kitchen_core._ops.attn.exact_reference import attend_in_pieces

MAX_EXACT_HEAD_DIM = 512
_MOST_SIGNATURES = 1024

_left_to_torch: dict[Hashable, bool] = {}


def _outputs(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty_strided(q.shape, strides_like(q)), new_lse(q, q.shape, rest[-1])


def _by_torch(q: Tensor, *rest: Any) -> Tensor:
    out, strides = attend_fused(q, *rest), strides_like(q)
    if out.stride() == strides:
        return out
    if all(a == b or n == 1 for a, b, n in zip(strides, out.stride(), q.shape, strict=True)):
        return out.as_strided(q.shape, strides)
    return q.new_empty_strided(q.shape, strides).copy_(out)


def _reference(outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    if torch_has_a_kernel(*args):
        # A copy would add half to the time of a cross-attention.
        outputs[0].set_(_by_torch(*args))  # type: ignore[call-overload]
    else:
        attend_in_pieces(*outputs, *args[:-1])


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """One for each kernel. They have tiles of keys that a mask changes, and plain ones."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    # Rounding the weights and the result costs 0.6 of these.
    for dtype, tolerance in [(torch.float16, 5e-4), (torch.bfloat16, 4e-3)]:
        for channels, rows, keys, mask, causal in [
            (64, 40, 100, normal(1, 1, 40, 100).to(dtype), False),
            (128, 72, 72, None, True),
            (256, 20, 56, torch.arange(56).view(1, 1, 1, 56) != 5, False),
            (512, 20, 40, None, True),
            # Hopper's own loop takes these.
            (64, 20, 260, None, False),
            (128, 20, 260, None, False),
            (512, 20, 70, None, False),
        ]:
            q, k, v = (normal(1, 1, count, channels).to(dtype) for count in (rows, keys, keys))
            label = f"{dtype}, D = {channels}, {keys} keys"
            yield Sample(label, (q, k, v, channels**-0.5, mask, causal, True), tolerance)


ATTENTION = Op(
    f"attention({INPUTS}, bool is_causal, bool return_lse) -> (Tensor, Tensor)",
    wheel="kitchen-attn",
    check=partial(check_inputs, MAX_EXACT_HEAD_DIM),
    outputs=_outputs,
    reference=_reference,
    samples=_samples,
    problem=problem,
)


def _is_left_to_torch(args: Sequence[Any]) -> bool:
    """Whether the op would only call PyTorch. Checks and dispatch take three times that call's host time."""
    if torch.compiler.is_compiling() or torch.version.hip or torch_is_watching() or is_recording():
        return False
    key = signature(ATTENTION, args)
    if key is None:
        return False
    answer = _left_to_torch.get(key)
    if answer is None:
        ATTENTION.check(ATTENTION.name, *args)
        choice = dispatch.choose(ATTENTION, args)
        if len(_left_to_torch) >= _MOST_SIGNATURES:
            _left_to_torch.clear()
        answer = _left_to_torch[key] = not (choice.kernel or choice.fallback) and torch_has_a_kernel(*args)
    return answer


@public(ATTENTION)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q k^T + attn_mask) v, with no quantization. The result has q's shape and dtype.

    q is (B, Hq, Lq, D), and k and v are (B, Hkv, Lk, D), with Hkv a divisor of Hq and D at most 512.
    `attn_mask` broadcasts to (B, Hq, Lq, Lk): True keeps a key, and floats are added. With `is_causal`,
    query i sees only keys 0 to i. A row with no key gives zeros. With `return_lse` the result is (out, lse),
    where lse is the fp32 (B, Hq, Lq) log-sum-exp.

    If q's heads lie side by side in memory, as in a view of (B, L, H, D), so do the result's.
    """
    scale, mask = with_defaults("attention", q, scale, attn_mask)
    args = q, k, v, scale, mask, bool(is_causal), bool(return_lse)
    if _is_left_to_torch(args):
        return _by_torch(*args)
    out, lse = replayed(ATTENTION, *args)
    return (out, lse) if return_lse else out
