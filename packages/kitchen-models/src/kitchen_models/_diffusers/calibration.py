"""Measures Sol-Attn against dense attention on a model's activations, and chooses a tau for each layer."""

import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm  # type: ignore[import-untyped]

import kitchen_core as ck
from kitchen_core._sdk import checks, chunks, exact_shares
from kitchen_models._attention import Router, Routing, is_plain, may_be_sparse, sink_blocks, sparse
from kitchen_models._attention_settings import Attention
from kitchen_models._checkpoint.policy import uncompiled
from kitchen_models._diffusers import routing
from kitchen_models._diffusers.components import components_of
from kitchen_models._diffusers.tradeoff import TAUS, Measured, Tradeoff

_OP = "calibrate"
_DEFAULTS = Attention()


class _Meter(Router):
    """Answers each long call with dense attention, and notes what the other choices would have cost."""

    def __init__(self, settings: Attention, tick: Callable[[], Any]) -> None:
        super().__init__(settings)
        self.tick, self.time = tick, 0.0
        # The names of the attention modules that are running, the innermost last.
        self.running: list[str] = []
        self.calls: list[Measured] = []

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
        *,
        layer: Hashable = None,
    ) -> Tensor | None:
        if not self.running or dropout_p or not is_plain(query, key, value, enable_gqa):
            return None
        if not may_be_sparse(self.settings, query, key, attn_mask, is_causal):
            return None
        kind, (batch, heads, tokens, channels) = query.device.type, query.shape
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
        masks = None if attn_mask is None else attn_mask.reshape(-1, tokens).expand(batch, -1)
        out = query.new_empty((batch, tokens, heads, channels), dtype=dtype).transpose(1, 2)
        totals = query.new_zeros(2 * len(TAUS) + 2, dtype=torch.float64)
        for item in range(batch):
            for some in chunks(heads, tokens * channels):
                sources = torch.arange(some.start, some.stop, device=key.device) // (heads // key.shape[1])
                part = query[item, None, some], key[item, None, sources], value[item, None, sources]
                q, k, v = (x.to(dtype) for x in part)
                mask = None if masks is None else masks[item]
                totals += self._measure(out[item, None, some], q, k, v, mask, scale)
        size, *rest = totals.tolist()
        errors, shares = rest[: len(TAUS) + 1], rest[len(TAUS) + 1 :]
        self.calls.append(
            Measured(
                self.running[-1],
                self.time,
                query.numel() * tokens,
                [error / size if error else 0.0 for error in errors],
                [share / (batch * heads) for share in shares],
            )
        )
        self.tick()
        return out

    def _measure(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None
    ) -> Tensor:
        """Summed over these heads: the dense result's squares, each choice's errors, and the shares."""
        settings, mask = self.settings, None if bias is None else bias.view(1, 1, 1, -1)
        with torch.autocast(q.device.type, enabled=False):
            # A kernel's result in 16 bits is well within any error that is worth asking for.
            halves = (x.bfloat16() if x.is_cuda and x.dtype == torch.float32 else x for x in (q, k, v))
            exact = out.copy_(ck.attention(*halves, scale=scale, attn_mask=mask)).float()
            others = [partial(sparse, settings, tau, q, k, v, mask, scale) for tau in TAUS]
            others.append(partial(ck.int8_attention, q, k, v, scale=scale, attn_mask=mask))
            norms = torch.stack([exact.norm(), *((other() - exact).norm() for other in others)])
            sinks = sink_blocks(settings.exact_tokens, q.shape[2])
            shares = exact_shares(
                q[0], k[0], q.shape[3] ** -0.5 if scale is None else scale, TAUS, sinks, bias
            )
        return torch.cat((norms.double().square(), shares * q.shape[1]))


def measure(target: Any, run: Callable[[], Any], attention: Attention, progress: bool) -> list[Measured]:
    denoisers = components_of(_OP, target).denoisers
    # Compiled code would miss the hooks.
    with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        meter = _Meter(
            attention,
            stack.enter_context(
                tqdm(desc="calibrating", unit=" calls", disable=not progress, leave=False)
            ).update,
        )

        def note_time(timestep: routing.Timestep, _model: nn.Module, args: Any, kwargs: Any) -> None:
            meter.time = timestep.read(args, kwargs)

        def enter(name: str, *_: Any) -> None:
            meter.running.append(uncompiled(name))

        def leave(*_: Any) -> None:
            meter.running.pop()

        for prefix, given in denoisers.items():
            model = getattr(given, "_orig_mod", given)
            if timestep := routing.timestep_of(model):
                stack.enter_context(
                    model.register_forward_pre_hook(partial(note_time, timestep), with_kwargs=True)
                )
            for name, module in model.named_modules(prefix=prefix):
                if routing.attends(module):
                    stack.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
        with Routing(meter):
            run()
    return meter.calls


def calibrate(
    target: Any,
    run: Callable[[], Any],
    error: float,
    *,
    phases: int = 3,
    attention: Attention = _DEFAULTS,
    progress: bool = True,
) -> Attention:
    """Call `run`, and choose the least work for which attention stays within `error`. Nothing changes.

    The error is the root mean square, over the calls that could be sparse, of ||result - dense|| / ||dense||.
    `attention` gives the other settings, such as `exact_tokens` and `sparse_from`.
    """
    checks.finite(_OP, "error", error, at_least=0)
    if type(phases) is not int or phases < 1:
        checks.refuse(_OP, "phases", repr(phases), "an integer of at least 1")
    if not isinstance(attention, Attention):
        checks.refuse(_OP, "attention", repr(attention), "a kitchen_models.Attention")
    if not callable(run):
        checks.refuse(_OP, "run", f"of type {type(run).__name__}", "a function that runs the model")
    calls = measure(target, run, attention, progress)
    if not calls:
        came = f"a function that made no self-attention call of {attention.sparse_from} keys or more"
        checks.refuse(_OP, "run", came, "one that does; or lower attention.sparse_from")
    for call in calls:
        if not sum(call.squared_errors) < float("inf"):
            checks.refuse(_OP, "run", f"a function under which {call.layer} is not finite", "one that works")
    tradeoff = Tradeoff(calls, phases)
    chosen = tradeoff.within(error)
    if progress:
        print(tradeoff.plot(chosen), file=sys.stderr)
    return replace(attention, tau=None, layers=tradeoff.layers(chosen), times=tradeoff.times)
