"""Attention over a sequence that is split across processes.

Each rank holds one stretch of the tokens, in rank order, as (B, T, H, D). Both schemes move data with
`all_to_all_single` on bytes, which RCCL, NCCL and gloo all have, for CPU and GPU tensors.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, MAX_HEAD_DIM, checks

# The others are shaped like q, or change the result's type.
_SPARSE_OPTIONS = ("tau", "sink_blocks", "sink_q", "topk_ratio", "tail", "token_aug", "key_order_from")
# Every rank must call the same function, with the same options. Each travels as text of this many bytes.
_SETTINGS = ("the function", "scale", "sparse", *_SPARSE_OPTIONS)
_SETTING_BYTES = 64


class _Share(NamedTuple):
    """What a rank holds. All zeros if its arguments were bad."""

    queries: int = 0
    keys: int = 0
    batch: int = 0
    heads: int = 0
    key_heads: int = 0
    head_dim: int = 0
    dtype_code: int = 0
    masked: int = 0

    def common(self) -> str:
        sizes = f"B = {self.batch}, H = {self.heads} and {self.key_heads}, D = {self.head_dim}"
        return f"{sizes}, {FLOATS[self.dtype_code]}, {'a' if self.masked else 'no'} key_mask"


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    sparse: bool = False,
    **options: Any,
) -> Tensor:
    """This rank's rows of the attention over all ranks' tokens. Each rank computes some of the heads.

    q is (B, Tq, H, D), k and v are (B, Tk, Hkv, D), and `key_mask` is bool (B, Tk), where Tq and Tk are this
    rank's own. It is `int8_attention`, or with `sparse` it is `sol_attn`, whose `options` count blocks of the
    whole sequence. Neither the tokens nor the heads need divide evenly.
    """
    op = "ulysses_attention"
    shares = _agree(op, q, k, v, scale, key_mask, group, sparse, options)
    rank, own = dist.get_rank(group), shares[0]
    queries, keys = [share.queries for share in shares], [share.keys for share in shares]
    if sparse and queries != keys:
        checks.refuse(op, "k", f"split as {keys}", f"split like q, as {queries}, with sparse=True")
    if sparse and any(keys):
        # A rank with no heads would not notice a bad option, and then wait for ever.
        whole = q.new_empty((own.batch, sum(keys), 1, own.head_dim), device="meta")
        bias = None if key_mask is None else key_mask.new_empty(whole.shape[:2], device="meta")
        ck.sol_attn(whole, whole, whole, scale=scale, key_bias=bias, **options)
    if not (any(queries) and any(keys)):
        return q.new_zeros(q.shape)

    repeats = own.heads // own.key_heads
    if repeats > 1 and (sparse or own.key_heads % len(shares)):
        k, v, repeats = k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2), 1
    key_heads = _even_split(k.shape[2], len(shares))
    heads = [count * repeats for count in key_heads]

    def gather_tokens(x: Tensor, lengths: Sequence[int], counts: Sequence[int]) -> Tensor:
        shapes = [(length, own.batch, counts[rank], own.head_dim) for length in lengths]
        received = _start_exchange(x.transpose(0, 1).split(list(counts), 2), shapes, group)()
        return received.view(sum(lengths), *shapes[0][1:]).transpose(0, 1)

    shape = q.shape
    q = gather_tokens(q, queries, heads)
    k, v = (gather_tokens(x, keys, key_heads) for x in (k, v))
    if key_mask is not None:
        shapes = [(length, own.batch) for length in keys]
        key_mask = _start_exchange([key_mask.T] * len(shares), shapes, group)().view(-1, own.batch).T
    if not heads[rank]:
        out = q
    elif sparse:
        out = ck.sol_attn(q, k, v, scale=scale, key_bias=key_mask, **options)
    else:
        out = _dense(q, k, v, scale, key_mask, False).transpose(1, 2)
    del q, k, v

    parts = [(own.batch, queries[rank], count, own.head_dim) for count in heads]
    received = _start_exchange(out.split(queries, 1), parts, group)()
    return torch.cat(_unpack(received, parts), 2).view(shape)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """This rank's rows of `int8_attention` over all ranks' tokens, with the arguments of `ulysses_attention`.

    Queries stay where they are. Keys and values pass from rank to rank while the last ones are being used.
    """
    shares = _agree("ring_attention", q, k, v, scale, key_mask, group, False, {})
    rank, size = dist.get_rank(group), len(shares)
    batch, queries, heads, head_dim = q.shape
    total = q.new_zeros((batch, heads, queries, head_dim), dtype=torch.float32)
    total_lse = total.new_full(total.shape[:3], -math.inf)

    def start_passing(x: Tensor, length: int) -> Callable[[], Tensor]:
        shape = (batch, length, *x.shape[2:])
        sent = [x if other == (rank + 1) % size else x[:0] for other in range(size)]
        shapes = [shape if other == (rank - 1) % size else (0,) for other in range(size)]
        finish = _start_exchange(sent, shapes, group)
        return lambda: finish().view(shape)

    held = [k, v] if key_mask is None else [k, v, key_mask]
    for step in range(1, size + 1):
        arrivals = [start_passing(x, shares[(rank - step) % size].keys) for x in held if step < size]
        if queries and held[0].shape[1]:
            out, lse = _dense(q, held[0], held[1], scale, None if key_mask is None else held[2], True)
            total_lse = torch.logaddexp(total_lse, lse)
            # This part's share of the weight so far. Where it has no key, both terms may be -inf.
            share = (lse - total_lse).exp().masked_fill(lse == -math.inf, 0)
            total.lerp_(out.float(), share[..., None])
        held = [finish() for finish in arrivals]
    return q.new_empty(q.shape).copy_(total.transpose(1, 2))


def _dense(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None, lse: bool) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask[:, None, None]
    return ck.int8_attention(q, k, v, scale=scale, attn_mask=mask, return_lse=lse)


def _even_split(count: int, parts: int) -> list[int]:
    return [count // parts + (part < count % parts) for part in range(parts)]


def _unpack(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _start_exchange(
    parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: "dist.ProcessGroup | None"
) -> Callable[[], Tensor]:
    """Send parts[r] to rank r, and receive shapes[r] from it. The result waits, and gives them end to end."""
    like = parts[0]
    sent = like.new_empty(sum(part.numel() for part in parts))
    for place, part in zip(_unpack(sent, [part.shape for part in parts]), parts, strict=True):
        place.copy_(part.detach())
    received = like.new_empty(sum(map(math.prod, shapes)))
    work = dist.all_to_all_single(
        received.view(torch.uint8),
        sent.view(torch.uint8),
        [math.prod(shape) * like.itemsize for shape in shapes],
        [part.numel() * like.itemsize for part in parts],
        group,
        async_op=True,
    )

    def finish() -> Tensor:
        work.wait()
        return received

    return finish


def _own_share(op: str, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> _Share:
    checks.tensor(op, "q", q, FLOATS, ndim=4)
    checks.tensor(op, "k", k, (q.dtype,), ndim=4, device=q.device)
    checks.tensor(op, "v", v, (q.dtype,), shape=k.shape, device=q.device)
    (batch, queries, heads, head_dim), (_, keys, key_heads, _) = q.shape, k.shape
    if not (batch and heads and 1 <= head_dim <= MAX_HEAD_DIM):
        allowed = f"(B, T, H, D) with B and H at least 1, and D from 1 to {MAX_HEAD_DIM}"
        checks.refuse(op, "q", f"of shape {tuple(q.shape)}", allowed)
    if k.shape != (batch, keys, key_heads, head_dim) or not key_heads or heads % key_heads:
        allowed = f"of shape ({batch}, Tk, Hkv, {head_dim}), where Hkv divides {heads}"
        checks.refuse(op, "k", f"of shape {tuple(k.shape)}", allowed)
    if scale is not None:
        checks.finite(op, "scale", scale)
    if mask is not None:
        checks.tensor(op, "key_mask", mask, (torch.bool,), shape=(batch, keys), device=q.device)
    return _Share(queries, keys, batch, heads, key_heads, head_dim, FLOATS.index(q.dtype), mask is not None)


def _own_settings(op: str, scale: float, sparse: bool, options: Mapping[str, Any]) -> list[str]:
    """As text that is equal where the meaning is: a default may be spelt out, and a pair may be a list."""
    checks.one_of(op, "sparse", sparse, (True, False))
    for name in options:
        if not sparse or name not in _SPARSE_OPTIONS:
            allowed = f"left out: the options are {', '.join(_SPARSE_OPTIONS)}, with sparse=True"
            checks.refuse(op, name, "given", allowed)
    texts = [op, repr(float(scale)), repr(bool(sparse))]
    parameters = inspect.signature(ck.sol_attn).parameters
    for name in _SPARSE_OPTIONS:
        default = parameters[name].default
        value = options.get(name, default)
        if isinstance(default, float) and isinstance(value, (int, float)):
            value = float(value)
        texts.append(repr(tuple(value) if isinstance(value, list) else value))
    return texts


def _from_all(message: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    size = dist.get_world_size(group)
    return _start_exchange([message] * size, [message.shape] * size, group)().view(size, -1).cpu()


def _agree(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    mask: Tensor | None,
    group: "dist.ProcessGroup | None",
    sparse: bool,
    options: Mapping[str, Any],
) -> list[_Share]:
    """Every rank's share. If one rank's arguments are bad then all raise, so that none is left waiting."""
    if not dist.is_available():
        raise RuntimeError(
            f"{op} needs torch.distributed, which torch {torch.__version__} was built without, as many of "
            "AMD's builds for Windows are. On one GPU, call kitchen_core.int8_attention or sol_attn"
        )
    if not dist.is_initialized():
        raise RuntimeError(f"{op}: call torch.distributed.init_process_group() first, under torchrun")
    if dist.get_rank(group) < 0:
        checks.refuse(op, "group", "one without this process", "one that holds it")
    checks.tensor(op, "q", q, (q.dtype,) if isinstance(q, Tensor) else ())
    failure = None
    try:
        own = _own_share(op, q, k, v, scale, mask)
        settings = _own_settings(op, own.head_dim**-0.5 if scale is None else scale, sparse, options)
    except ck.ArgumentError as error:
        own, settings, failure = _Share(), [""] * len(_SETTINGS), error
    text = b"".join(setting.encode().ljust(_SETTING_BYTES)[:_SETTING_BYTES] for setting in settings)
    received = _from_all(torch.tensor([*own, *text], dtype=torch.int64, device=q.device), group)
    shares = list(itertools.starmap(_Share, received[:, : len(own)].tolist()))
    if failure:
        raise failure
    for rank, share in enumerate(shares):
        if not share.batch:
            raise ck.ArgumentError(f"{op}: rank {rank} was given bad arguments; see its error")
    for rank, share in enumerate(shares):
        if share.common() != shares[0].common():
            checks.refuse(op, f"rank {rank}'s input", share.common(), f"like rank 0's: {shares[0].common()}")
    spellings = received[:, len(own) :].unflatten(1, (len(_SETTINGS), -1))
    for rank, setting, _ in (spellings != spellings[0]).nonzero().tolist():
        came, first = (
            bytes(spellings[r, setting].tolist()).decode(errors="replace").strip() for r in (rank, 0)
        )
        checks.refuse(op, f"{_SETTINGS[setting]} on rank {rank}", came, f"like rank 0's: {first}")
    return shares
