"""Runs cases on one GPU, beside the peer where it is installed."""

import gc
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import metadata
from types import ModuleType
from typing import Any

import torch

import kitchen_core
from kitchen_core._base.bench_case import Case
from kitchen_core._cli.benchmark.card import Card
from kitchen_core._cli.benchmark.measure import measure
from kitchen_core._cli.benchmark.report import Report
from kitchen_core._cli.benchmark.result import KITCHEN, PEER, PORTABLE
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import portable_loops

ROUNDS = 9


def run(
    cases: Sequence[Case],
    device: Device,
    *,
    rounds: int = ROUNDS,
    without: Collection[str] = (),
    portable: bool = False,
) -> Report:
    """Time the cases, printing each as it ends. `portable` adds Kitchen without Hopper's own loops."""
    card = Card(device)
    with card.current():
        return run_on(card, cases, rounds, without, portable)


def run_on(
    card: Card, cases: Sequence[Case], rounds: int, without: Collection[str], portable: bool = False
) -> Report:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        peer, about_peer = (
            (None, "left out") if PEER in without else stack.enter_context(peer_on(card.device))
        )
        report = Report(card, about_peer, rounds)
        print(report.heading(), flush=True)
        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case.name}", flush=True)
            with ExitStack() as forcing:
                # A kernel is timed even where PyTorch is the default. With none, each case gives its reason.
                if not case.whole:
                    with suppress(kitchen_core.BackendNotFoundError):
                        forcing.enter_context(kitchen_core.use_backend(card.device.backend))
                result = measure(case, _functions(case, peer, without, portable), card, rounds)
            if case.whole:
                gc.collect()  # A model's modules refer to themselves.
            card.release_memory()
            print(report.add(result), flush=True)
    print(report.summary(), flush=True)
    return report


def _functions(
    case: Case, peer: ModuleType | None, without: Collection[str], portable: bool
) -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {KITCHEN: partial(case.call, kitchen_core)}
    # The host's share is the same on either loop.
    if portable and not case.host:
        functions[PORTABLE] = portable_loops()(functions[KITCHEN])
    if peer and case.peer:
        functions[PEER] = partial(case.peer if callable(case.peer) else case.call, peer)
    return functions | {name: other for name, other in case.others.items() if name not in without}


@contextmanager
def peer_on(device: Device) -> Iterator[tuple[ModuleType | None, str]]:
    """comfy_kitchen, held to its kernels so that no ratio is against its plain PyTorch path."""
    try:
        peer = importlib.import_module("comfy_kitchen")
        backend = peer.list_backends()[device.backend]
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "comfy_kitchen"
        yield None, "comfy-kitchen is not installed" if absent else f"comfy-kitchen does not load: {error}"
        return
    if not backend["available"]:
        yield None, f"comfy-kitchen has no {device.backend} backend: {backend['unavailable_reason']}"
        return
    name = "comfy-kitchen"
    with suppress(metadata.PackageNotFoundError):
        name += f" {metadata.version(name)}"
    peer.disable_backend("eager")
    try:
        yield peer, name
    finally:
        peer.enable_backend("eager")
