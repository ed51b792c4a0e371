"""Runs Sol-Attn on chunks of a fused projection: RoPE, then the summarizing and packing kernels, on each.

V waits in the output until all of it has been measured, so no scale from an earlier step can spoil it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _launch, _sol, _views
from kitchen_attn._launch import MEASURE, PACK_CHUNK, PACK_REST, SUMMARIZE, SURVEY
from kitchen_attn._rope import run_pair
from kitchen_core._ops.attn import attention_tiles
from kitchen_core._ops.attn.attention_plan import SLOTS, SOL_DIMS, SURVEY_VECTORS, Sizes, sol_plan
from kitchen_core._ops.attn.key_order import BLOCK, sol_key_order
from kitchen_core._ops.attn.masks import LOG2_E
from kitchen_core._ops.attn.sol_chunked import Call, check_permutation, split_arguments
from kitchen_core._ops.attn.sol_reference import Options
from kitchen_core._sdk import Gpu, Kernel, ceil_div, chunks


class _Producer:
    def __init__(
        self, gpu: Gpu, outputs: tuple[Tensor, Tensor, Tensor], call: Call, options: Options
    ) -> None:
        self.gpu, self.call, self.options = gpu, call, options
        self.out, *self.next_statistics = outputs
        dim = len(call.q_weight)
        self.sizes = Sizes(1, call.h, call.t, call.h, call.t, dim, dim)
        self.workspace = _launch.workspace(sol_plan(self.sizes, options.token_aug), self.out)

    def prepare(
        self, steps: int, centre: Tensor | None, scale: float, sources: Any = (None,) * 3, **more: Any
    ) -> None:
        block_len = self.options.block_len
        _launch.prepare(
            self.gpu, self.sizes, self.workspace, sources, scale, steps=steps,
            block_len=None if block_len is None else block_len.contiguous(),
            carried=(centre, *self.next_statistics),
            stash=None if centre is None else _views.view(self.out, 1),
            **more,
        )  # fmt: skip

    def _room(self) -> Tensor:
        """For a piece of the rotated q and k, (2, 1, rows, h, D). V's codes are not there yet."""
        call, dim, dtype = self.call, self.sizes.dim, self.out.dtype
        rows = ceil_div(call.t, BLOCK) // (2 * dtype.itemsize) * BLOCK
        if not rows:
            return self.out.new_empty(2, 1, BLOCK, call.h, dim)
        return self._slot("v_codes", dtype, 2 * rows * dim).view(2, 1, rows, call.h, dim)

    def read_chunks(self, centre: Tensor | None, scale: float) -> None:
        """One pass. It measures the statistics, and given a `centre` for the keys, quantizes q and k."""
        call, room = self.call, self._room()
        freqs, rope = call.freqs, (call.rope_eps, 0, call.rope_split_half)
        for rows, piece in call.pieces(room.shape[2]):
            count = rows.stop - rows.start
            q, k = room[:, :, :count]
            steps = SUMMARIZE | (0 if rows.start else SURVEY)
            if centre is None:
                run_pair(self.gpu, (k, k), piece[1], None, freqs[:, rows], call.k_weight, None, *rope)
                q = k
            else:
                run_pair(
                    self.gpu, (q, k), piece[0], piece[1], freqs[:, rows], call.q_weight, call.k_weight, *rope
                )
                steps |= PACK_CHUNK
            tiles = (rows.start // BLOCK, ceil_div(count, BLOCK))
            self.prepare(steps, centre, scale, [_views.view(x, 1) for x in (q, k, piece[2])], tiles=tiles)
            del piece
        self.prepare(MEASURE, centre, scale, drifts=True)

    def _slot(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        buffer, offsets, _ = self.workspace
        start, size = offsets[SLOTS.index(name)], self.call.h * math.prod(shape) * dtype.itemsize
        return buffer[start : start + size].view(dtype).view(self.call.h, *shape)

    def attend_reordered(self, centre: Tensor, order: Tensor | None) -> None:
        """An order needs all of a head's rows, so a few heads at a time are widened and quantized again."""
        call, dim, blocks = self.call, self.sizes.dim, ceil_div(self.call.t, BLOCK)
        q, k = (self._slot(name, torch.int8, blocks * BLOCK, dim) for name in ("q_codes", "k_codes"))
        q_scales = self._slot("q_scales", torch.float32, blocks * BLOCK)
        k_scales = self._slot("k_scales", torch.float32, blocks, 4)
        balance = self._slot("survey", torch.float32, SURVEY_VECTORS, dim)[:, :1]
        for some in chunks(call.h, call.t * dim):
            with torch.autocast(q.device.type, enabled=False):
                widened = (
                    attention_tiles.unpack_queries(q[some], q_scales[some]).mul_(balance[some]),
                    attention_tiles.unpack_keys(k[some], k_scales[some])
                    .div_(balance[some])
                    .add_(centre[some, None]),
                )
            qs, ks = (x[None, :, : call.t].transpose(1, 2) for x in widened)
            vs = self.out[:, :, some].to(torch.float32, copy=True)
            own = sol_key_order(qs, ks, call.key_order_from or 0) if order is None else order[:, some]
            _sol.attend(self.gpu, self.out[:, :, some], None, qs, ks, vs, self.options, own)


def _run(gpu: Gpu, outputs: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    call, options = split_arguments(args)
    order = None if call.order is None else check_permutation(call.order)
    producer = _Producer(gpu, outputs, call, options)
    if call.kmean is None or call.vscale is None:
        producer.read_chunks(None, options.scale)
        centre = outputs[1].clone()
    else:
        centre = _views.packed(call.kmean)
    if order is None and call.key_order_from is None:
        producer.read_chunks(centre, options.scale)
        producer.prepare(PACK_REST, centre, options.scale)
        _sol.attend_prepared(gpu, producer.sizes, producer.workspace, options, outputs[0], drifts=True)
    else:
        producer.read_chunks(centre, 1 / LOG2_E)
        producer.attend_reordered(centre, order)


def _declines(_gpu: Gpu, *args: Any) -> str | None:
    channels = len(split_arguments(args)[0].q_weight)
    return None if channels in SOL_DIMS else f"the head size is {channels}, not one of {SOL_DIMS}"


KERNELS = [Kernel(op="sol_attn_chunked", family="sol_attn", run=_run, declines=_declines)]
