"""Sol-Attn: attention that is exact on the key blocks that matter, and pooled on the rest."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.attn import sol_reference
from kitchen_core._ops.attn.attention_samples import with_outliers, with_weak_keys
from kitchen_core._ops.attn.key_order import BLOCK, check_start, sol_key_order
from kitchen_core._ops.attn.sol_reference import Options
from kitchen_core._ops.common.draws import normal

MASK_DTYPES = (torch.bool, *FLOATS)
TOKEN_BUDGETS = (0, 64, 128, 192, 256)
# Lists of key blocks hold 16-bit numbers.
MAX_KEYS = 65535 * BLOCK
OPTIONS_SCHEMA = (
    "float tau, float scale, SymInt[] sinks, Tensor? key_bias, float topk_ratio, bool tail, "
    "Tensor? block_len, Tensor? coarse_gate, int token_aug, SymInt q_offset"
)
_INTEGERS = (int, torch.SymInt)


def sink_ranges(op: str, sink_blocks: Sequence[int] | None, sink_q: Sequence[int] | None) -> list[int]:
    ranges: list[int] = []
    for name, value in (("sink_blocks", sink_blocks), ("sink_q", sink_q)):
        if value is None:
            ranges += (0, 0)
        elif (
            isinstance(value := checks.plain(value), (list, tuple))
            and len(value) == 2
            and all(isinstance(end, _INTEGERS) for end in value)
            and 0 <= value[0] <= value[1]
        ):
            ranges += (min(end, MAX_KEYS) for end in value)
        else:
            checks.refuse(op, name, repr(value), "two block numbers with 0 <= first <= end")
    return ranges


def default_scale(scale: float | None, channels: int) -> float:
    return max(1, channels) ** -0.5 if scale is None else checks.plain(scale)


def check_options(
    op: str, options: Options, shape: Sequence[int], keys: int, device: torch.device, order: str | None
) -> None:
    """`shape` is q's, and `order` names the argument that reorders the rows, if one does."""
    batch, rows, _, _ = shape
    if keys > MAX_KEYS:
        checks.refuse(op, "the number of keys", keys, f"at most {MAX_KEYS}")
    if not isinstance(options.tau, (int, float)) or not -math.inf <= options.tau <= math.inf:
        checks.refuse(op, "tau", repr(options.tau), "a number other than NaN")
    checks.finite(op, "scale", options.scale)
    if not isinstance(options.topk_ratio, (int, float)) or not 0 <= options.topk_ratio < 1:
        checks.refuse(op, "topk_ratio", repr(options.topk_ratio), "in [0, 1)")
    if not isinstance(options.token_aug, int) or options.token_aug not in TOKEN_BUDGETS:
        checks.refuse(op, "token_aug", repr(options.token_aug), checks.either(TOKEN_BUDGETS))
    if not isinstance(options.q_offset, _INTEGERS) or not 0 <= options.q_offset <= keys - rows:
        checks.refuse(op, "q_offset", repr(options.q_offset), f"an integer in [0, {keys - rows}]")
    if options.key_bias is not None:
        checks.tensor(op, "key_bias", options.key_bias, MASK_DTYPES, device=device)
        found = tuple(options.key_bias.shape)
        if found != (1, keys) and found != (batch, keys):
            allowed = f"({keys},), (n, {keys}) or (n, 1, 1, {keys}), where n is 1 or the batch size {batch}"
            checks.refuse(op, "key_bias", f"of shape {found}", f"of shape {allowed}")
    if options.block_len is not None:
        blocks = (ceil_div(rows, BLOCK),)
        checks.tensor(op, "block_len", options.block_len, [torch.int32], shape=blocks, device=device)
    if options.coarse_gate is not None:
        checks.tensor(op, "coarse_gate", options.coarse_gate, FLOATS, shape=shape, device=device)
    if keys == rows and not order:
        return
    given = [name for name in ("block_len", "coarse_gate") if getattr(options, name) is not None]
    if keys != rows and (given or order):
        checks.refuse(
            op, order or given[0], f"given with {rows} queries and {keys} keys", "None unless equal"
        )
    if order:
        given += ["key_bias"] * (options.key_bias is not None) + ["token_aug"] * bool(options.token_aug)
        if given:
            checks.refuse(op, given[0], f"given with {order}", "left at its default when rows are reordered")


def _check(op: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    *options, key_order_from, _ = rest
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    dtypes, device = (q.dtype,), q.device
    checks.tensor(op, "k", k, dtypes, ndim=4, device=device)
    batch, rows, heads, channels = shape = q.shape
    key_shape = k.shape
    keys = key_shape[1]
    if rows < 1 or channels < 1:
        checks.refuse(op, "q", f"of shape {tuple(shape)}", "(B, T, H, D) with T and D at least 1")
    if key_shape != (batch, keys, heads, channels) or keys < rows:
        allowed = f"of shape ({batch}, Tk, {heads}, {channels}) with Tk at least {rows}"
        checks.refuse(op, "k", f"of shape {tuple(key_shape)}", allowed)
    checks.tensor(op, "v", v, dtypes, shape=key_shape, device=device)
    if key_order_from is not None:
        check_start(op, "key_order_from", key_order_from, rows)
    order = None if key_order_from is None else "key_order_from"
    check_options(op, Options(*options), shape, keys, device, order)


def _outputs(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _ = shape = q.shape
    return q.new_empty(shape), q.new_empty((batch, heads, rows if rest[-1] else 0), dtype=torch.float32)


def _reference(outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    *options, key_order_from, return_lse = rest
    order = None if key_order_from is None else sol_key_order(q, k, key_order_from)
    sol_reference.attend(outputs[0], outputs[1] if return_lse else None, q, k, v, Options(*options), order)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    plain = Options(1.0, 1.0, [0] * 4, None, 0.0, True, None, None, 0, 0)

    def sample(
        label: str, tensors: Sequence[Tensor], options: Options, start: int | None, bound: float
    ) -> Sample:
        return Sample(label, (*(x[None, :, None].bfloat16() for x in tensors), *options, start, True), bound)

    for channels in (64, 96, 128, 256):
        options = plain._replace(tau=9.0, scale=channels**-0.5)
        # The budget has room for every key, so that no rounding can tip a key over a bin's edge.
        q, k, v = with_outliers(generator, 70, 260, channels)
        yield sample(
            f"token_aug, {channels} channels", (q, k, v), options._replace(token_aug=128), None, 0.025
        )
        # The last block alone is reordered, which leaves it as it is on every device.
        q, k, v = normal(generator, 3, 130, channels)
        yield sample(f"key order, {channels} channels", (q, k, v), options, 128, 0.025)
    q, k, v, bias = with_weak_keys(generator, 20, 64)
    yield sample("weak keys", (q, k, v), plain._replace(key_bias=bias[None]), None, 0.01)


SOL_ATTN = Op(
    f"sol_attn(Tensor q, Tensor k, Tensor v, {OPTIONS_SCHEMA}, int? key_order_from, bool return_lse)"
    " -> (Tensor, Tensor)",
    wheel="kitchen-attn",
    check=_check,
    outputs=_outputs,
    reference=_reference,
    samples=_samples,
)


@public(SOL_ATTN)
def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float = 1.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    sink_q: Sequence[int] | None = None,
    key_bias: Tensor | None = None,
    topk_ratio: float = 0.0,
    tail: bool = True,
    block_len: Tensor | None = None,
    coarse_gate: Tensor | None = None,
    token_aug: int = 0,
    q_offset: int = 0,
    key_order_from: int | None = None,
    *,
    return_lse: bool = False,
) -> Any:
    """Block-sparse attention on (B, T, H, D) tensors. The result is contiguous, with q's shape and dtype.

    Each block of 64 queries attends exactly to its neighbours, to the sinks, and to the key blocks whose mean
    scores more than `tau` standard deviations above the average (or to the best `topk_ratio` of them). Every
    other block counts as one pooled key, unless `tail` is False. A larger `tau` is quicker and less exact.

    With `return_lse` the result is (out, lse), where lse is the fp32 (B, H, T) log-sum-exp of the scores.
    docs/ops/attention.md describes every option.
    """
    checks.tensor("sol_attn", "q", q, FLOATS, ndim=4)
    if isinstance(key_bias, Tensor):
        if key_bias.ndim == 1:
            key_bias = key_bias[None]
        elif key_bias.ndim == 4 and key_bias.shape[1:3] == (1, 1):
            key_bias = key_bias[:, 0, 0]
    scale, sinks = default_scale(scale, q.shape[3]), sink_ranges("sol_attn", sink_blocks, sink_q)
    tau, topk_ratio, token_aug, q_offset, key_order_from = checks.plain(
        (tau, topk_ratio, token_aug, q_offset, key_order_from)
    )
    options = (
        tau,
        scale,
        sinks,
        key_bias,
        topk_ratio,
        bool(tail),
        block_len,
        coarse_gate,
        token_aug,
        q_offset,
    )
    out, lse = SOL_ATTN(q, k, v, *options, key_order_from, bool(return_lse))
    return (out, lse) if return_lse else out
