"""Sol-Attn straight from chunks of a fused QKV projection, which never has to exist whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._machine import platform
from kitchen_core._ops.attn import sol_reference
from kitchen_core._ops.attn.key_order import BLOCK, check_start, sol_key_order
from kitchen_core._ops.attn.rope import rotated
from kitchen_core._ops.attn.sol_attn import OPTIONS_SCHEMA, check_options, default_scale, sink_ranges
from kitchen_core._ops.attn.sol_reference import Options
from kitchen_core._ops.common.chunks import chunks as slices
from kitchen_core._ops.common.draws import normal

_OP = "sol_attn_chunked"


class Call(NamedTuple):
    """The op's arguments up to its Options."""

    rope_freqs: Tensor
    chunks: Any  # a list of tensors, or a _Stream
    t: int
    h: int
    q_weight: Tensor
    k_weight: Tensor
    kmean: Tensor | None
    vscale: Tensor | None
    rope_eps: float
    rope_split_half: bool
    order: Tensor | None
    key_order_from: int | None

    @property
    def freqs(self) -> Tensor:
        return self.rope_freqs.reshape(1, self.t, 1, -1, 2, 2)

    def pieces(self, most_rows: int) -> Iterator[tuple[slice, Sequence[Tensor]]]:
        """One pass over the chunks: which rows, and their q, k and v, each (1, rows, h, D)."""
        start = 0
        for chunk in self.chunks:
            rows = chunk.shape[0]
            for first in range(0, rows, most_rows):
                count = min(most_rows, rows - first)
                span = slice(start, start + count)
                yield span, chunk[first : first + count].view(1, count, 3, self.h, -1).unbind(2)
                start += count
            del chunk  # before the producer makes the next


def split_arguments(args: Sequence[Any]) -> tuple[Call, Options]:
    count = len(Call._fields)
    return Call(*args[:count]), Options(*args[count:])


def _check_chunk(chunk: Tensor, start: int, call: Call, dtype: torch.dtype | None) -> None:
    dtypes = [dtype] if dtype else FLOATS
    checks.tensor(_OP, "a chunk", chunk, dtypes, ndim=2, device=call.rope_freqs.device)
    rows, width = chunk.shape
    if width != 3 * call.h * len(call.q_weight):
        checks.refuse(_OP, "a chunk", f"{width} wide", f"3 * h * D = {3 * call.h * len(call.q_weight)} wide")
    if rows and start % BLOCK:
        checks.refuse(_OP, "a chunk's first row", start, f"a multiple of {BLOCK}")
    if start + rows > call.t:
        checks.refuse(_OP, "the number of rows in qkv_chunks", f"at least {start + rows}", f"t = {call.t}")


def _checked(chunks: Iterable[Tensor], call: Call, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
    start = 0
    for chunk in chunks:
        _check_chunk(chunk, start, call, dtype)
        start, dtype = start + chunk.shape[0], chunk.dtype
        yield chunk
        del chunk
    if start != call.t:
        checks.refuse(_OP, "the number of rows in qkv_chunks", start, f"t = {call.t}")


class _Stream:
    """Stands in for the list of chunks. Each pass calls `produce`, and checks the chunks as they come."""

    def __init__(self, produce: Callable[[], Iterable[Tensor]], call: Call) -> None:
        self._produce, self._call = produce, call
        self._rest: Iterator[Tensor] | None = _checked(produce(), call)
        self._first = [next(self._rest)]
        self.dtype = self._first[0].dtype

    def __iter__(self) -> Iterator[Tensor]:
        rest, self._rest = self._rest, None
        if self._first:
            yield self._first.pop()
        yield from rest or _checked(self._produce(), self._call, self.dtype)


def _check(op: str, *args: Any) -> None:
    call, options = split_arguments(args)
    for name, value in (("t", call.t), ("h", call.h)):
        if not isinstance(value, (int, torch.SymInt)) or value < 1:
            checks.refuse(op, name, repr(value), "a positive integer")
    checks.tensor(op, "rope_freqs", call.rope_freqs, FLOATS)
    device, shape = call.rope_freqs.device, call.rope_freqs.shape
    checks.tensor(op, "qk_norm_weights[0]", call.q_weight, FLOATS, ndim=1, device=device)
    (channels,) = call.q_weight.shape
    checks.tensor(op, "qk_norm_weights[1]", call.k_weight, FLOATS, shape=(channels,), device=device)
    if (
        len(shape) < 3
        or shape[-2:] != (2, 2)
        or not 0 < 2 * shape[-3] <= channels
        or call.rope_freqs.numel() != 4 * call.t * shape[-3]
    ):
        allowed = f"of shape (..., R/2, 2, 2), with {call.t} entries in ... and 0 < R <= {channels}"
        checks.refuse(op, "rope_freqs", f"of shape {tuple(shape)}", allowed)
    checks.finite(op, "rope_eps", call.rope_eps, at_least=0)
    for name, statistic in (("kmean", call.kmean), ("vscale", call.vscale)):
        if statistic is not None:
            checks.tensor(op, name, statistic, [torch.float32], shape=(call.h, channels), device=device)
    order = None
    if call.key_order_from is not None:
        check_start(op, order := "key_order_from", call.key_order_from, call.t)
    if call.order is not None:
        if order:
            checks.refuse(op, "order", "given with key_order_from", "None, or else key_order_from must be")
        checks.tensor(
            op, order := "order", call.order, [torch.int32], shape=(1, call.h, call.t), device=device
        )
    check_options(op, options, (1, call.t, call.h, channels), call.t, device, order)
    if call.chunks is not None:
        list(_checked(call.chunks, call))


def check_permutation(order: Tensor) -> Tensor:
    """`order`, safe to index with. It waits for the device, except in a graph, where it can only clamp."""
    device = platform.current.device_of(order)
    rows = torch.arange(order.shape[2], device=order.device)
    if not (device and platform.current.capturing(device)) and (order.sort().values != rows).any():
        checks.refuse(_OP, "order", "not a permutation", f"one of range({len(rows)}) for each head")
    return order.clamp(0, len(rows) - 1).contiguous()


def _outputs(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, _ = split_arguments(args)
    dtype = (call.chunks if isinstance(call.chunks, _Stream) else call.chunks[0]).dtype
    new, shape = call.rope_freqs.new_empty, (call.h, call.q_weight.shape[0])
    return (
        new((1, call.t, *shape), dtype=dtype),
        new(shape, dtype=torch.float32),
        new(shape, dtype=torch.float32),
    )


def _reference(outputs: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    """It keeps q, k and v whole in the chunks' dtype, and so has no use for the statistics."""
    call, options = split_arguments(args)
    out, kmean, vscale = outputs
    order = None if call.order is None else check_permutation(call.order)
    q, k, v = out.new_empty(3, *out.shape)
    for rows, piece in call.pieces(max(1, 2**24 // out[0, 0].numel())):
        for whole, x, weight in ((q, piece[0], call.q_weight), (k, piece[1], call.k_weight)):
            whole[:, rows] = rotated(x, call.freqs[:, rows], weight, call.rope_eps, call.rope_split_half)
        v[:, rows] = piece[2]
    live = sol_reference.live_rows(call.t, options.block_len, out.device).flatten()[: call.t, None, None]
    for some in slices(call.h, out[0, :, 0].numel()):
        kmean[some] = k[0, :, some].float().masked_fill(~live, 0).sum(0) / live.sum()
        values = v[0, :, some].float()
        vscale[some] = (values.masked_fill(~live, 0).abs().amax(0) * 1.1 / 127).clamp_min(1e-8)
    if call.key_order_from is not None:
        order = sol_key_order(q, k, call.key_order_from)
    sol_reference.attend(out, None, q, k, v, options, order)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """One for each of RoPE's kernels. The first has several chunks, a tail, and no statistics."""
    options = Options(1.0, 0.125, [0] * 4, None, 0.0, True, None, None, 0, 0)
    weight = torch.ones(64, dtype=torch.float32)
    for dtype, rows, pairs in [
        (torch.bfloat16, 200, 24),
        (torch.float16, 20, 32),
        (torch.float32, 20, 8),
        (torch.bfloat16, 20, 5),
    ]:
        qkv = normal(generator, rows, 3 * 64)
        qkv[9, 128:] *= 20
        chunks, freqs = list(qkv.to(dtype).split(128)), normal(generator, rows, pairs, 2, 2) / 2
        kmean, vscale = (None, None) if rows > 128 else (weight[None] / 8, weight[None] / 127)
        call = Call(freqs, chunks, rows, 1, weight, weight, kmean, vscale, 1e-6, True, None, None)
        yield Sample(f"{dtype}, {rows} rows, {pairs} pairs", (*call, *options), 0.025)


SOL_ATTN_CHUNKED = Op(
    f"{_OP}(Tensor rope_freqs, Tensor[] chunks, SymInt t, SymInt h, Tensor q_weight, Tensor k_weight, "
    "Tensor? kmean, Tensor? vscale, float rope_eps, bool rope_split_half, Tensor? order, "
    f"int? key_order_from, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    wheel="kitchen-attn",
    check=_check,
    outputs=_outputs,
    reference=_reference,
    samples=_samples,
)


@public(SOL_ATTN_CHUNKED)
def sol_attn_chunked(
    qkv_chunks: Iterable[Tensor] | Callable[[], Iterable[Tensor]],
    t: int,
    h: int,
    rope_freqs: Tensor,
    qk_norm_weights: Sequence[Tensor],
    kmean: Tensor | None = None,
    vscale: Tensor | None = None,
    tau: float = 1.0,
    topk_ratio: float = 0.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    sink_q: Sequence[int] | None = None,
    rope_eps: float = 1e-6,
    tail: bool = True,
    block_len: Tensor | None = None,
    coarse_gate: Tensor | None = None,
    token_aug: int = 0,
    rope_split_half: bool = True,
    order: Tensor | None = None,
    key_order_from: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """RMS norm and RoPE on q and k, then `sol_attn`, from (rows, 3 * h * D) chunks of a fused projection.

    Each chunk is quantized as it comes, and starts at a multiple of 64 rows. The result is
    (out, kmean, vscale), where out is (1, t, h, D). Pass the other two to the next denoising step: without
    them the chunks are read twice, so a callable is called twice and a plain iterable is held whole.
    """
    if not isinstance(qk_norm_weights, (list, tuple, Tensor)) or len(qk_norm_weights) != 2:
        checks.refuse(_OP, "qk_norm_weights", f"of type {type(qk_norm_weights).__name__}", "two tensors")
    if not callable(qkv_chunks) and (isinstance(qkv_chunks, Tensor) or not isinstance(qkv_chunks, Iterable)):
        came = f"of type {type(qkv_chunks).__name__}"
        checks.refuse(_OP, "qkv_chunks", came, "an iterable of tensors, or a function that returns one")
    q_weight, k_weight = qk_norm_weights
    checks.tensor(_OP, "qk_norm_weights[0]", q_weight, FLOATS, ndim=1)
    scale, sinks = default_scale(scale, q_weight.shape[0]), sink_ranges(_OP, sink_blocks, sink_q)
    t, h, tau, topk_ratio, rope_eps, token_aug, key_order_from = checks.plain(
        (t, h, tau, topk_ratio, rope_eps, token_aug, key_order_from)
    )
    options = (tau, scale, sinks, None, topk_ratio, bool(tail), block_len, coarse_gate, token_aug, 0)
    rest = (t, h, q_weight, k_weight, kmean, vscale, rope_eps, bool(rope_split_half), order, key_order_from)

    one_pass = kmean is not None and vscale is not None
    streams = callable(qkv_chunks) or (one_pass and not isinstance(qkv_chunks, (list, tuple)))
    produce = qkv_chunks if callable(qkv_chunks) else lambda: qkv_chunks
    # A graph has no place for a generator, so under torch.compile the chunks are all made first.
    if not streams or torch.compiler.is_compiling():
        return SOL_ATTN_CHUNKED(rope_freqs, list(produce()), *rest, *options)
    _check(_OP, rope_freqs, None, *rest, *options)
    stream = _Stream(produce, Call(rope_freqs, None, *rest))
    with torch.no_grad():
        return SOL_ATTN_CHUNKED.outside_torch(rope_freqs, stream, *rest, *options)
