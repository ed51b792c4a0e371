"""Times the contenders of one case against each other."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import kitchen_core
from kitchen_core._base.bench_case import Case
from kitchen_core._base.errors import BackendError
from kitchen_core._base.torch_private import tree_leaves
from kitchen_core._cli.benchmark.baseline import AttentionWatch
from kitchen_core._cli.benchmark.card import Card
from kitchen_core._cli.benchmark.profile import profile
from kitchen_core._cli.benchmark.result import KITCHEN, Result, Timing
from kitchen_core._engine.recorder import Call, recording
from kitchen_core._engine.verification import summary

# Calls rotate among sets of inputs this large in all: several times an RDNA card's 128 MB Infinity Cache.
_ROTATED_BYTES = 512 * 2**20
_MOST_SETS = 32
# One timing is a batch of calls that lasts about this long, and is short enough for the launch queue.
_BATCH_MS = 10.0
_MOST_CALLS = 40
_HOST_CALLS = 200
_SAMPLED_ELEMENTS = 2**18

Inputs = tuple[Any, ...]
# An output's shape, and some of its values.
_Sample = tuple[torch.Size, Tensor] | None


class _Contender:
    def __init__(self, function: Callable[..., Any], sets: Sequence[Inputs], card: Card, case: Case) -> None:
        self._function, self._sets, self._card, self._host = function, cycle(sets), card, case.host
        self._runs_ahead = not (case.host or case.whole)
        # Outputs rotate too: the allocator would hand back the one block that is still in the cache.
        self._outputs: deque[Any] = deque(maxlen=len(sets) - 1)
        self.timing = Timing([], card.peak_bytes(lambda: function(*sets[0])))
        self._waits = 0
        self._calls = len(sets)
        lap = card.time(self._batch)
        self._calls = (
            _HOST_CALLS if case.host else min(_MOST_CALLS, math.ceil(_BATCH_MS * len(sets) / lap.gpu_ms))
        )
        self._host_ms = lap.host_ms * self._calls / len(sets)

    def _batch(self) -> None:
        for _ in range(self._calls):
            self._outputs.append(self._function(*next(self._sets)))

    def time_one_round(self) -> None:
        lap = self._card.time(self._batch, min(2 * self._host_ms + 0.5, 25.0) if self._runs_ahead else 0.0)
        self._host_ms = lap.host_ms
        self.timing.by_host |= lap.by_host
        self.timing.rounds_ms.append((lap.host_ms if self._host else lap.gpu_ms) / self._calls)
        self._waits += self._runs_ahead and lap.caught_up and lap.host_ms > lap.gpu_ms / 2
        # Fewer than half of the rounds do not move the median.
        self.timing.waited = 2 * self._waits >= len(self.timing.rounds_ms)


def measure(case: Case, functions: Mapping[str, Callable[..., Any]], card: Card, rounds: int) -> Result:
    """Kitchen must be the first of `functions`, with its kernels forced."""
    result = Result(case)
    try:
        sets = _input_sets(case, card)
        # A dry run spares a slow reference. Only a real one meets the first-use check, which may fail.
        for dry in (False,) if case.whole else (True, False):
            with recording(dry=dry) as calls:
                functions[KITCHEN](*sets[0])
            if declined := _declined(case, calls):
                break
    except Exception as error:
        _skip(result, KITCHEN, error)
        return result
    result.backends = {call.op.name: call.choice.backend for call in calls}
    if declined or not calls:
        result.skipped[KITCHEN] = declined[0] if declined else "the case calls none of Kitchen's ops"
    del calls

    contenders: dict[str, _Contender] = {}
    samples: dict[str, _Sample] = {}
    for name, function in functions.items():
        if name not in result.skipped:
            try:
                # On inputs of its own, since a contender may work in place.
                inputs, watch = sets[0] if case.whole else make_inputs(case, card, seed=0), AttentionWatch()
                # Under a function mode, a fused block steps aside and a compiled one is compiled again.
                with nullcontext() if case.whole and name != "torch" else watch:
                    samples[name] = _sample(function(*inputs))
                del inputs
                contenders[name] = _Contender(function, sets, card, case)
                contenders[name].timing.attention = watch.backend
            except Exception as error:  # Another library can refuse in any way it likes.
                _skip(result, name, error)

    # Clocks and temperature drift, so the contenders take turns, and turns at going first. One that draws
    # much power slows the next, so every other round runs backwards.
    order = deque(contenders)
    for number in range(rounds):
        turns = list(order)
        for name in turns[:1] + (turns[:0:-1] if number % 2 else turns[1:]):
            try:
                contenders[name].time_one_round()
            except Exception as error:
                _skip(result, name, error)
                order.remove(name)
        order.rotate(-1)
    for name, contender in contenders.items():
        if name in order:
            result.timings[name] = contender.timing
            if name != KITCHEN:
                contender.timing.difference = _difference(samples[name], samples.get(KITCHEN))
    if case.whole and KITCHEN in result.timings:
        result.profile = profile(lambda: functions[KITCHEN](*sets[0]), card.device)
    return result


def _declined(case: Case, calls: Sequence[Call]) -> list[str]:
    slow = (call for call in calls if (call.choice.fallback if case.whole else call.choice.kernel is None))
    return [f"{call.op.name}: {call.choice.reason}" for call in slow]


def _input_sets(case: Case, card: Card) -> list[Inputs]:
    first = make_inputs(case, card, seed=0)
    size = case.bytes_moved or sum(x.nbytes for x in tree_leaves(first) if isinstance(x, Tensor))
    count = min(_MOST_SETS, math.ceil(_ROTATED_BYTES / size)) if size and not case.host else 1
    return [first, *(make_inputs(case, card, seed) for seed in range(1, count))]


def make_inputs(case: Case, card: Card, seed: int) -> Inputs:
    with torch.device(card.torch_device), kitchen_core.use_backend("eager"):
        torch.manual_seed(seed)
        return case.inputs()


def _skip(result: Result, name: str, error: Exception) -> None:
    if isinstance(error, ModuleNotFoundError):
        result.skipped[name] = f"it needs {error.name}"
        return
    if isinstance(error, torch.OutOfMemoryError):
        result.skipped[name] = "it does not fit in the card's memory"
        return
    result.skipped[name] = summary(error)
    result.failed |= name == KITCHEN and not isinstance(error, BackendError)


def _sample(output: Any) -> _Sample:
    first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.numel()), None)
    if first is None:
        return None
    sample = first
    while sample.numel() > _SAMPLED_ELEMENTS:
        longest = max(range(sample.ndim), key=sample.size)
        sample = sample[(slice(None),) * longest + (slice(None, None, 3),)]
    return first.shape, sample.to(torch.float32, copy=True)


def _difference(theirs: _Sample, ours: _Sample) -> float | None:
    if theirs is None or ours is None or theirs[0] != ours[0]:
        return None
    return ((theirs[1] - ours[1]).norm() / ours[1].norm()).item()
