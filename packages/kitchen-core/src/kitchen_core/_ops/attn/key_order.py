"""An order of the rows in which each block of 64 holds keys that the queries score alike."""

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import ceil_div
from kitchen_core._engine.functions import public
from kitchen_core._ops.common import forms
from kitchen_core._ops.common.chunks import chunks

BLOCK = 64
_FEATURES = 16
_SAMPLES = 4096


def check_start(op: str, argument: str, start: object, rows: int) -> None:
    if not isinstance(start, int) or start % BLOCK or not 0 <= start < rows:
        checks.refuse(op, argument, repr(start), f"a multiple of {BLOCK} in [0, {rows})")


@public(None)
def sol_key_order(q: Tensor, k: Tensor, start: int = 0) -> Tensor:
    """The order that `sol_attn(key_order_from=start)` attends in: int32 (B, H, T), position -> source row.

    q and k are (B, T, H, D). Rows before `start` stay where they are.
    """
    checks.tensor("sol_key_order", "q", q, FLOATS, ndim=4)
    checks.tensor("sol_key_order", "k", k, [q.dtype], shape=q.shape, device=q.device)
    batch, rows, heads, channels = q.shape
    start = checks.plain(start)
    check_start("sol_key_order", "start", start, rows)
    order = torch.arange(rows, dtype=torch.int32, device=q.device).repeat(batch, heads, 1)
    if rows - start <= BLOCK:
        return order
    with torch.no_grad(), forms.no_autocast(q.device):
        for item in range(batch):
            for some in chunks(heads, (rows - start) * channels // 8):
                movable = (x[item, start:, some].transpose(0, 1) for x in (q, k))
                order[item, some, start:] = _bisect(_features(*movable)) + start
    return order


def _finite(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True).nan_to_num_(0, 0, 0)


def _unit(x: Tensor, dim: int | tuple[int, int] = -1) -> Tensor:
    return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp_min(1e-30)


def _factor(gram: Tensor, ridge: float) -> Tensor:
    """L with L L^T = gram + ridge * (its mean diagonal) * I. The `_ex` form does not wait for the device."""
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += ridge * diagonal.mean(1, keepdim=True) + 1e-20
    return torch.linalg.cholesky_ex(gram).L


def _features(q: Tensor, k: Tensor) -> Tensor:
    """Each key as a unit vector in the few directions where the queries tell keys apart the most."""
    step = max(1, q.shape[1] // _SAMPLES)
    queries = _finite(q[:, ::step])
    queries -= queries.mean(1, keepdim=True)
    metric = _factor(queries.mT @ queries / queries.shape[1], 1e-3)
    keys = _unit(_finite(k[:, ::step]) @ metric)
    moment = _unit(keys.mT @ keys, (1, 2))
    # Subspace iteration: an eigensolver would synchronise, and could not be captured in a graph.
    basis = moment[:, :, :_FEATURES]
    for _ in range(6):
        basis = _unit(moment @ basis, 1)
        basis = torch.linalg.solve_triangular(_factor(basis.mT @ basis, 1e-5), basis.mT, upper=False).mT
    return _unit(_finite(k) @ (metric @ basis)).nan_to_num_(0, 0, 0)


def _principal_direction(covariance: Tensor) -> Tensor:
    for _ in range(3):
        covariance = _unit(covariance, (-2, -1))
        covariance = covariance @ covariance
    return _unit(covariance.sum(-1))


def _bisect(features: Tensor) -> Tensor:
    """Halve each run of blocks along its principal direction, a whole level of the tree at a time."""
    heads, rows, width = features.shape
    blocks = ceil_div(rows, BLOCK)
    count = torch.arange(blocks * BLOCK, device=features.device)
    # A leading 1 puts the counts and the sums into the second moments. Padding rows are all zero.
    points = features.new_zeros(heads, blocks * BLOCK, width + 1)
    points[:, :rows, 0], points[:, :rows, 1:] = 1, features
    order = count.expand(heads, -1)
    for level in range((blocks - 1).bit_length()):
        nodes = 1 << level
        node_of = count[:blocks] * nodes // blocks
        members = ((count[:nodes] * blocks + nodes - 1) // nodes)[:, None] + count[: ceil_div(blocks, nodes)]
        inside = members * nodes // blocks == count[:nodes, None]
        tiles = points.view(heads, blocks, BLOCK, width + 1)
        moments = ((tiles.mT @ tiles)[:, members.clamp_max(blocks - 1)] * inside[..., None, None]).sum(2)
        sums = moments[..., 1:, :1]
        covariance = moments[..., 1:, 1:] - sums * sums.mT / moments[..., :1, :1]
        along = (tiles[..., 1:] * _principal_direction(covariance)[:, node_of, None]).sum(-1)
        rank = (along + 4 * node_of[:, None]).flatten(1)
        rank[:, rows:] = torch.inf
        moves = rank.argsort(dim=1, stable=True)
        order = order.gather(1, moves)
        points = points.gather(1, moves[..., None].expand_as(points))
    return order[:, :rows]
