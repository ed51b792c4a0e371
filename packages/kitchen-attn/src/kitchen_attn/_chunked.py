"""Runs Sol-Attn on chunks of a fused projection: RoPE, then the summarizing and packing kernels, on each."""

import math
from typing import Any

import torch
from torch import Tensor

from kitchen_attn import _launch, _sol, _views
from kitchen_attn._launch import CLEAR, MEASURE, PACK, SUMMARIZE
from kitchen_attn._rope import run_pair
from kitchen_core._ops.attn import attention_tiles
from kitchen_core._ops.attn.attention_plan import SLOTS, SOL_DIMS, Sizes, sol_plan
from kitchen_core._ops.attn.key_order import BLOCK, sol_key_order
from kitchen_core._ops.attn.sol_chunked import Call, check_permutation, split_arguments
from kitchen_core._ops.attn.sol_reference import LOG2_E, Options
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

    def read_chunks(self, given: tuple[Tensor, Tensor] | None, scale: float) -> None:
        """One pass. It measures the statistics, and if some are `given`, quantizes with those."""
        call, block_len = self.call, self.options.block_len
        shared: dict[str, Any] = {
            "block_len": None if block_len is None else block_len.contiguous(),
            "carried": (*(given or (None, None)), *self.next_statistics),
        }

        def prepare(steps: int, sources: Any = (None,) * 3, **more: Any) -> None:
            _launch.prepare(
                self.gpu, self.sizes, self.workspace, sources, scale, steps=steps, **shared, **more
            )

        # Nothing is in the output yet, so its two halves can hold a piece of the rotated q and k.
        rows_at_once = max(1, call.t // (2 * BLOCK)) * BLOCK
        room = self.out if call.t >= 2 * BLOCK else self.out.new_empty(1, 2 * BLOCK, *self.out.shape[2:])
        freqs, rope = call.freqs, (call.rope_eps, 0, call.rope_split_half)
        prepare(CLEAR)
        for rows, piece in call.pieces(rows_at_once):
            count = rows.stop - rows.start
            q, k = room[:, :count], room[:, count : 2 * count]
            if given:
                run_pair(
                    self.gpu, (q, k), piece[0], piece[1], freqs[:, rows], call.q_weight, call.k_weight, *rope
                )
            else:
                run_pair(self.gpu, (k, k), piece[1], None, freqs[:, rows], call.k_weight, None, *rope)
            tiles = (rows.start // BLOCK, ceil_div(count, BLOCK))
            prepare(
                SUMMARIZE | (PACK if given else 0), [_views.view(x, 1) for x in (q, k, piece[2])], tiles=tiles
            )
            del piece
        prepare(MEASURE, drifts=True)

    def _slot(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        buffer, offsets, _ = self.workspace
        start, size = offsets[SLOTS.index(name)], self.call.h * math.prod(shape) * dtype.itemsize
        return buffer[start : start + size].view(dtype).view(self.call.h, *shape)

    def attend_reordered(self, centre: Tensor, order: Tensor | None) -> None:
        """An order needs all of a head's rows, so a few heads at a time are widened and quantized again."""
        call, dim, blocks = self.call, self.sizes.dim, ceil_div(self.call.t, BLOCK)
        q, k = (self._slot(name, torch.int8, blocks * BLOCK, dim) for name in ("q_codes", "k_codes"))
        v = self._slot("v_codes", torch.uint8, blocks * BLOCK, dim)
        q_scales = self._slot("q_scales", torch.float32, blocks * BLOCK)
        k_scales = self._slot("k_scales", torch.float32, blocks, 4)
        value_scale = self._slot("value_scale", torch.float32, 2, dim)
        for some in chunks(call.h, call.t * dim):
            with torch.autocast(q.device.type, enabled=False):
                widened = (
                    attention_tiles.unpack_queries(q[some], q_scales[some]),
                    attention_tiles.unpack_keys(k[some], k_scales[some]).add_(centre[some, None]),
                    attention_tiles.unpack_values(v[some], value_scale[some]),
                )
            qs, ks, vs = (x[None, :, : call.t].transpose(1, 2) for x in widened)
            own = sol_key_order(qs, ks, call.key_order_from or 0) if order is None else order[:, some]
            _sol.attend(self.gpu, self.out[:, :, some], None, qs, ks, vs, self.options, own)


def _run(gpu: Gpu, outputs: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    call, options = split_arguments(args)
    order = None if call.order is None else check_permutation(call.order)
    producer = _Producer(gpu, outputs, call, options)
    if call.kmean is None or call.vscale is None:
        producer.read_chunks(None, options.scale)
        given = (outputs[1].clone(), outputs[2].clone())
    else:
        given = (_views.packed(call.kmean), _views.packed(call.vscale))
    if order is None and call.key_order_from is None:
        producer.read_chunks(given, options.scale)
        _sol.attend_prepared(gpu, producer.sizes, producer.workspace, options, outputs[0], drifts=True)
    else:
        producer.read_chunks(given, 1 / LOG2_E)
        producer.attend_reordered(given[0], order)


def _declines(_gpu: Gpu, *args: Any) -> str | None:
    channels = len(split_arguments(args)[0].q_weight)
    return None if channels in SOL_DIMS else f"the head size is {channels}, not one of {SOL_DIMS}"


KERNELS = [Kernel(op="sol_attn_chunked", family="sol_attn", run=_run, declines=_declines)]
