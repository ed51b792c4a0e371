"""Dense attention on INT8 operands, in one step or in two."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.attn.arguments import (
    INPUTS,
    check_inputs,
    check_mask,
    new_lse,
    problem,
    strides_like,
    with_defaults,
)
from kitchen_core._ops.attn.attention_plan import DENSE_DIMS, MAX_HEAD_DIM, padded_dim
from kitchen_core._ops.attn.attention_samples import with_outliers, with_weak_keys
from kitchen_core._ops.attn.attention_survey import MOST_APART
from kitchen_core._ops.attn.int8_attention_reference import Operands, attend, quantize
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.masks import by_row, count_passes, private_copy
from kitchen_core._ops.attn.sol_attn import MASK_DTYPES
from kitchen_core._ops.common.draws import uniform


@dataclass(frozen=True, eq=False)
class PrequantizedInt8Attention:
    """What `prequantize_int8_attention` returns. The tensors' contents are opaque."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    original_head_dim: int
    input_dtype: torch.dtype
    attention_scale: float
    cta_k: int
    attn_mask: Tensor | None
    key_bias: Tensor
    score_shift: Tensor
    key_len: int
    other_operands: tuple[Tensor, ...] = ()


# The Operands that have no field of their own.
_OTHERS = slice(7, -1)


def _layout(
    batch: int, heads: int, rows: int, key_heads: int, keys: int, channels: int
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each of the Operands."""
    dim = padded_dim(channels, DENSE_DIMS)
    q_tiles, k_tiles = ceil_div(rows, BLOCK), ceil_div(keys, BLOCK)
    return [
        ((batch, heads, q_tiles * BLOCK, dim), torch.int8),
        ((batch, key_heads, k_tiles * BLOCK, dim), torch.int8),
        ((batch, key_heads, k_tiles * BLOCK, dim), torch.uint8),
        ((batch, heads, q_tiles * BLOCK), torch.float32),
        ((batch, key_heads, k_tiles, 4), torch.float32),
        ((batch, key_heads, 2, dim), torch.float32),
        ((batch, k_tiles * BLOCK), torch.float32),
        ((batch, key_heads, dim + 4), torch.int32),
        ((batch, key_heads, MOST_APART), torch.int32),
        ((batch, key_heads, MOST_APART), torch.float32),
        ((batch, key_heads, 2 * MOST_APART, dim), torch.int8),
        ((batch, key_heads, MOST_APART, dim), torch.bfloat16),
        ((batch, heads, rows), torch.float32),
    ]


def _new_operands(q: Tensor, k: Tensor, _v: Tensor, _scale: float, mask: Tensor | None) -> tuple[Tensor, ...]:
    batch, heads, rows, channels = q.shape
    layout = _layout(count_passes(mask) * batch, heads, rows, k.shape[1], k.shape[2], channels)
    return tuple(q.new_empty(shape, dtype=dtype) for shape, dtype in layout)


def _outputs(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, return_lse, like_q = rest
    out = q.new_empty_strided(q.shape, strides_like(q)) if like_q else q.new_empty(q.shape)
    return out, new_lse(q, q.shape, return_lse)


def _reference(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    *_flags: bool,
) -> None:
    operands = Operands(*_new_operands(q, k, v, scale, mask))
    quantize(operands, q, k, v, scale, mask)
    attend(outputs, operands, by_row(mask), k.shape[2])


def _check_operands(op: str, *args: Any) -> None:
    *tensors, mask, keys, channels, dtype, _ = args
    operands = Operands(*tensors)
    checks.tensor(op, "quantized.k", operands.k, [torch.int8], ndim=4)
    checks.tensor(op, "quantized.score_shift", operands.score_shift, [torch.float32], ndim=3)
    checks.one_of(op, "quantized.input_dtype", dtype, FLOATS)
    if not 1 <= channels <= MAX_HEAD_DIM:
        checks.refuse(op, "quantized.original_head_dim", channels, f"in [1, {MAX_HEAD_DIM}]")
    (batch, heads, rows), key_heads, device = (
        operands.score_shift.shape,
        operands.k.shape[1],
        operands.k.device,
    )
    if not operands.k.numel() or heads % key_heads:
        checks.refuse(
            op, "quantized.k", f"of shape {tuple(operands.k.shape)}", f"of heads that divide {heads}"
        )
    layout = _layout(batch, heads, rows, key_heads, keys, channels)
    for name, tensor, (shape, stored) in zip(Operands._fields, operands, layout, strict=True):
        checks.tensor(op, f"quantized.{name}", tensor, [stored], shape=shape, device=device)
    if mask is not None:
        checks.tensor(op, "attn_mask", mask, MASK_DTYPES, ndim=4)
    if batch % count_passes(mask):
        checks.refuse(op, "quantized.attn_mask", "not the one it was quantized with", "left as it was")
    check_mask(op, mask, (batch // count_passes(mask), heads, rows, keys), device)


def _new_results_from_operands(*args: Any) -> tuple[Tensor, Tensor]:
    *_, shifts, mask, _, channels, dtype, return_lse = args
    batch, heads, rows = shifts.shape
    shape = batch // count_passes(mask), heads, rows, channels
    return shifts.new_empty(shape, dtype=dtype), new_lse(shifts, shape, return_lse)


def _sample_inputs(generator: torch.Generator, channels: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """100 rows fill most of a tall block, and are too few to be given one unasked."""
    q, k, v = (x[None, None].to(dtype) for x in with_outliers(generator, 100, 150, channels))
    return q, k, v, channels**-0.5, None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for channels, dtype in zip(DENSE_DIMS, (torch.float16, torch.bfloat16, torch.float32), strict=True):
        # Sound kernels are off by 0.005 to 0.007. It is the weak keys below that catch a wrong rounding.
        yield Sample(f"{channels} channels", (*_sample_inputs(generator, channels, dtype), True, False), 0.01)
    q, k, v, bias = (x.half() for x in with_weak_keys(generator, 20, 128))
    inputs = (x[None, None] for x in (q, k, v))
    yield Sample("weak keys", (*inputs, 1.0, bias.expand(1, 1, 20, -1), False, False), 0.006)


def _operand_samples(generator: torch.Generator) -> Iterator[Sample]:
    q, k, v, scale, _ = _sample_inputs(generator, 64, torch.float16)
    mask = uniform(generator, 1, 1, 100, 150) < 0.8
    operands = _new_operands(q, k, v, scale, mask)
    quantize(operands, q, k, v, scale, mask)
    yield Sample("masked", (*operands, mask, 150, 64, torch.float16, True), 0.01)


_check = partial(check_inputs, MAX_HEAD_DIM)

INT8_ATTENTION = Op(
    f"int8_attention({INPUTS}, bool return_lse, bool like_q) -> (Tensor, Tensor)",
    wheel="kitchen-attn",
    check=_check,
    outputs=_outputs,
    reference=_reference,
    samples=_samples,
    problem=lambda *args: problem(*args[:-1]),
)
PREQUANTIZE = Op(
    f"prequantize_int8_attention({INPUTS}) -> ({', '.join(['Tensor'] * len(Operands._fields))})",
    wheel="kitchen-attn",
    check=_check,
    outputs=_new_operands,
    reference=quantize,
    samples=lambda generator: [Sample("outliers", _sample_inputs(generator, 128, torch.bfloat16), 0.005)],
)
FROM_PREQUANTIZED = Op(
    f"int8_attention_from_prequantized({', '.join(f'Tensor {name}' for name in Operands._fields)}, "
    "Tensor? attn_mask, SymInt keys, SymInt channels, ScalarType dtype, bool return_lse) -> (Tensor, Tensor)",
    wheel="kitchen-attn",
    check=_check_operands,
    outputs=_new_results_from_operands,
    reference=lambda outputs, *args: attend(outputs, Operands(*args[:-5]), *args[-5:-3]),
    samples=_operand_samples,
)


@public(INT8_ATTENTION)
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q k^T + attn_mask) v, with INT8 operands. The result has q's shape and dtype.

    q is (B, Hq, Lq, D), and k and v are (B, Hkv, Lk, D), with Hkv a divisor of Hq and D at most 256.
    `attn_mask` broadcasts to (B, Hq, Lq, Lk): True keeps a key, and floats are added. A row with no key gives
    zeros. With `return_lse` the result is (out, lse), where lse is the fp32 (B, Hq, Lq) log-sum-exp.
    """
    scale, mask = with_defaults("int8_attention", q, scale, attn_mask)
    out, lse = replayed(INT8_ATTENTION, q, k, v, scale, mask, bool(return_lse), False)
    return (out, lse) if return_lse else out


def int8_attention_like_q(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None
) -> Tensor:
    """Its result's heads lie side by side if q's do, which spares a model a copy."""
    return replayed(INT8_ATTENTION, q, k, v, *with_defaults("int8_attention", q, scale, mask), False, True)[0]


@public(PREQUANTIZE)
def prequantize_int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, attn_mask: Tensor | None = None
) -> PrequantizedInt8Attention:
    """The first half of `int8_attention`. The result holds no reference to q, k, v or the mask."""
    scale, mask = with_defaults("prequantize_int8_attention", q, scale, attn_mask)
    operands = Operands(*PREQUANTIZE(q, k, v, scale, mask))
    mask = by_row(mask)
    return PrequantizedInt8Attention(
        q=operands.q,
        k=operands.k,
        v=operands.v,
        q_scale=operands.q_scale,
        k_scale=operands.k_scale,
        v_scale=operands.v_scale,
        original_head_dim=q.shape[3],
        input_dtype=q.dtype,
        attention_scale=scale,
        cta_k=BLOCK,
        attn_mask=None if mask is None else private_copy(mask),
        key_bias=operands.key_bias,
        score_shift=operands.score_shift,
        key_len=k.shape[2],
        other_operands=tuple(operands)[_OTHERS],
    )


@public(FROM_PREQUANTIZED)
def int8_attention_from_prequantized(
    quantized: PrequantizedInt8Attention, *, return_lse: bool = False
) -> Any:
    """The second half of `int8_attention`, with the same result."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        came = f"of type {type(quantized).__name__}"
        checks.refuse("int8_attention_from_prequantized", "quantized", came, "a PrequantizedInt8Attention")
    out, lse = FROM_PREQUANTIZED(
        *(getattr(quantized, name) for name in Operands._fields[: _OTHERS.start]),
        *quantized.other_operands,
        quantized.score_shift,
        quantized.attn_mask,
        quantized.key_len,
        quantized.original_head_dim,
        quantized.input_dtype,
        bool(return_lse),
    )
    return (out, lse) if return_lse else out
