"""The workspace of the attention kernels: one buffer, cut into slots."""

from functools import lru_cache
from typing import NamedTuple

from kitchen_core._base import checks
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.functions import public
from kitchen_core._ops.attn.attention_survey import MOST_APART
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.sol_attn import MAX_KEYS, TOKEN_BUDGETS

MAX_HEAD_DIM = 256
SOL_DIMS = (64, 96, 128, MAX_HEAD_DIM)
DENSE_DIMS = (64, 128, MAX_HEAD_DIM)

# The order of `Slot` in kitchen-attn's int8/workspace.h.
SLOTS = (
    "q_codes", "k_codes", "v_codes", "q_scales", "k_scales", "value_scale", "bias", "value_sums",
    "apart_keys", "apart_scales", "apart_codes", "apart_values", "centre", "counts", "key_means", "survey",
    "candidates", "variance", "drift", "value_means", "centroids", "tail_weights", "apart_sets", "lists",
    "list_counts", "bitmap", "pair_centroids", "pair_codes", "pair_scales", "floors", "histograms",
    "token_counts", "admitted", "extra_tiles",
)  # fmt: skip
# The slots that are left when dense attention's operands are tensors of their own.
_TEMPORARY = ("centre", "counts", "key_means", "survey", "candidates")
# `Survey` and `Candidates` in int8/args.h.
SURVEY_VECTORS, _CANDIDATES_BYTES = 13, 404


class Sizes(NamedTuple):
    batch: int
    heads: int
    rows: int
    key_heads: int
    keys: int
    channels: int
    dim: int  # the channels, padded


class Plan(NamedTuple):
    total: int
    offsets: tuple[int, ...]  # of each slot, or -1
    # token_aug: keys to a pair of query blocks, stretches of keys, and pairs whose extra tiles fit at once.
    tokens: tuple[int, int, int] = (0, 0, 0)


def padded_dim(channels: int, dims: tuple[int, ...]) -> int:
    return next(dim for dim in dims if dim >= channels)


def _ceil(count: int, unit: int = BLOCK) -> int:
    return ceil_div(count, unit)


def _lay_out(sizes: dict[str, int]) -> Plan:
    offsets, end = [], 0
    for slot in SLOTS:
        offsets.append(end if slot in sizes else -1)
        end += _ceil(sizes.get(slot, 0), 128) * 128
    return Plan(_ceil(end, 512) * 512, tuple(offsets))  # torch allocates in units of 512 bytes


def _operand_bytes(sizes: Sizes) -> dict[str, int]:
    batch, heads, rows, key_heads, keys, _, dim = sizes
    q_tiles, k_tiles = batch * heads * _ceil(rows), batch * key_heads * _ceil(keys)
    each_head = {
        "value_scale": dim * 8,
        "value_sums": (dim + 4) * 4,
        "apart_keys": MOST_APART * 4,
        "apart_scales": MOST_APART * 4,
        "apart_codes": MOST_APART * dim * 2,
        "apart_values": MOST_APART * dim * 2,
        "centre": dim * 4,
        "survey": SURVEY_VECTORS * dim * 4,
        "candidates": _CANDIDATES_BYTES,
    }
    return {slot: batch * key_heads * size for slot, size in each_head.items()} | {
        "q_codes": q_tiles * BLOCK * dim,
        "k_codes": k_tiles * BLOCK * dim,
        "v_codes": k_tiles * BLOCK * dim,
        "q_scales": q_tiles * BLOCK * 4,
        "k_scales": k_tiles * 16,
        "bias": batch * _ceil(keys) * BLOCK * 4,
        "counts": k_tiles * 4,
        "key_means": k_tiles * dim * 4,
    }


@lru_cache(256)
def dense_plan(sizes: Sizes, with_operands: bool) -> Plan:
    slots = _operand_bytes(sizes)
    return _lay_out(slots if with_operands else {slot: slots[slot] for slot in _TEMPORARY})


@lru_cache(256)
def sol_plan(sizes: Sizes, token_aug: int) -> Plan:
    heads, dim = sizes.batch * sizes.heads, sizes.dim
    q_blocks, k_blocks = _ceil(sizes.rows), _ceil(sizes.keys)
    padded = _ceil(k_blocks) * BLOCK
    each_head = {
        # With reordered rows the first two are used again, for tiles of pooled blocks and their biases.
        "key_means": padded * dim * 4 + padded // 2,
        "tail_weights": padded * 8,
        "variance": dim * 4,
        "drift": dim * 4,
        "value_means": k_blocks * dim * 4,
        "centroids": q_blocks * dim * 4,  # and then the tails
        "apart_sets": q_blocks * 4,
        "lists": q_blocks * k_blocks * 2,
        "list_counts": q_blocks * 4,
        "bitmap": q_blocks * padded // 8,
    }
    slots = _operand_bytes(sizes) | {slot: heads * size for slot, size in each_head.items()}
    if not token_aug:
        return _lay_out(slots)

    pairs, pair_tiles = heads * _ceil(q_blocks, 2), heads * _ceil(q_blocks, 2 * BLOCK)
    # The band takes at least two blocks, so a short sequence cannot use its whole budget.
    tiles = min(token_aug // BLOCK, max(1, k_blocks - 2))
    at_once = max(1, pairs // tiles)
    # Enough blocks of threads to fill a GPU, and few enough keys to each for counters of 16 bits.
    stretches = max(min(_ceil(1024, pair_tiles), _ceil(k_blocks, 4), 24), _ceil(k_blocks, 1023))
    slots |= {
        "pair_centroids": pairs * dim * 4,
        "pair_codes": pair_tiles * BLOCK * dim,
        "pair_scales": pair_tiles * BLOCK * 4,
        "floors": pairs * 4,
        "histograms": pairs * 128 * 4,
        "token_counts": pairs * 4,
        "admitted": pairs * tiles * BLOCK * 4,
        # It holds the stretches' partial tails first.
        "extra_tiles": max(at_once * tiles * (BLOCK * (2 * dim + 4) + 16), pairs * stretches * (dim + 1) * 4),
    }
    return _lay_out(slots)._replace(tokens=(tiles * BLOCK, stretches, at_once))


@public(None)
def sol_attn_plan(
    batch: int, seq_len: int, num_heads: int, token_aug: int = 0, key_len: int = -1, head_dim: int = 128
) -> dict[str, int]:
    """The workspace that the kernels of `sol_attn` and `sol_attn_chunked` allocate, besides the result.

    `total` is its size in bytes. The other entries are the sizes of its parts: `quantized` (Q, K and V),
    `routing` (the only one that grows with the square of the length), `tokens` and `summaries`.
    """
    batch, seq_len, num_heads, key_len, head_dim = checks.plain(
        (batch, seq_len, num_heads, key_len, head_dim)
    )
    keys = seq_len if key_len == -1 else key_len
    for name, value, least, most in [
        ("batch", batch, 1, 2**31 - 1),
        ("seq_len", seq_len, 1, MAX_KEYS),
        ("num_heads", num_heads, 1, 2**31 - 1),
        ("key_len", keys, seq_len, MAX_KEYS),
        ("head_dim", head_dim, 1, MAX_HEAD_DIM),
    ]:
        if not isinstance(value, int) or not least <= value <= most:
            checks.refuse("sol_attn_plan", name, repr(value), f"an integer in [{least}, {most}]")
    checks.one_of("sol_attn_plan", "token_aug", token_aug, TOKEN_BUDGETS)
    sizes = Sizes(batch, num_heads, seq_len, num_heads, keys, head_dim, padded_dim(head_dim, SOL_DIMS))
    total, offsets, _ = sol_plan(sizes, int(token_aug))
    start = dict(zip(SLOTS, offsets, strict=True))
    tokens = total - start["pair_centroids"] if token_aug else 0
    return {
        "total": total,
        "quantized": start["centre"],
        "summaries": start["lists"] - start["centre"],
        "routing": total - tokens - start["lists"],
        "tokens": tokens,
    }
