"""Times one problem: our variants, the op's reference, PyTorch and the peer."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

import kitchen_core
from kitchen_core._base.problem import Problem
from kitchen_core._cli.benchmark.card import Card, quickest_float
from kitchen_core._cli.benchmark.measure import make_inputs, measure
from kitchen_core._cli.benchmark.result import KITCHEN, PEER
from kitchen_core._cli.tuner.cases import case_of
from kitchen_core._engine import dispatch, tuning
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.tuning_file import MARGIN, Tuned
from kitchen_core._machine.plugin import describe_variant


class Outcome(NamedTuple):
    tuned: Tuned
    # Every contender that was timed, our default under "kitchen".
    ms: dict[str, float]
    # The reason, by contender.
    left_out: dict[str, str]


class NotTimedError(Exception):
    pass


def contest(problem: Problem, card: Card, peer: ModuleType | None, rounds: int) -> Outcome:
    device, op = card.device, declared[problem.op]
    if reason := dispatch.why_no_kernel(op, device):
        raise NotTimedError(reason)
    choice = dispatch.kernel_choice(op, device)
    assert choice.kernel
    assert choice.gpu
    case = case_of(problem, quickest_float(device))
    ours = partial(case.call, kitchen_core)

    def forced(variant: Mapping[str, Any]) -> Callable[..., Any]:
        """Through dispatch and replay, just as the stored table will be followed."""
        table = tuning.trial(device, {problem.key: Tuned(dict(variant), {KITCHEN: 1.0})})
        return tuning.following(table)(ours)

    listed = choice.kernel.variants(choice.gpu) if choice.kernel.variants else ()
    variants: dict[str, dict[str, Any]] = {KITCHEN: {}}
    variants |= {describe_variant(variant): dict(variant) for variant in listed if variant}
    with kitchen_core.use_backend(device.backend):
        functions = {name: forced(variant) for name, variant in variants.items()}
        left_out = _giving_other_bits(functions, make_inputs(case, card, seed=0))
        functions = {name: function for name, function in functions.items() if name not in left_out}
        if choice.kernel.torch_is_faster:
            functions["eager"] = kitchen_core.use_backend("eager")(ours)
        if peer and case.peer:
            functions[PEER] = partial(case.peer if callable(case.peer) else case.call, peer)
        result = measure(case, functions | dict(case.others), card, rounds)
    if KITCHEN not in result.timings:
        raise NotTimedError(result.skipped[KITCHEN])
    ms = {name: timing.ms for name, timing in result.timings.items()}
    best = min(variants.keys() & ms.keys(), key=lambda name: ms[name] * (1 if name == KITCHEN else MARGIN))
    rivals = {name: time for name, time in ms.items() if name not in variants}
    return Outcome(Tuned(variants[best], {KITCHEN: ms[best]} | rivals), ms, left_out | result.skipped)


def _giving_other_bits(
    functions: Mapping[str, Callable[..., Any]], inputs: tuple[Any, ...]
) -> dict[str, str]:
    """A picture must not change because its maker tuned the card."""
    expected = functions[KITCHEN](*inputs)
    return {
        name: "it gives other bits than the default"
        for name, function in functions.items()
        if name != KITCHEN and not torch.equal(function(*inputs), expected)
    }
