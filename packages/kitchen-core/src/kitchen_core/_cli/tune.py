"""`kitchen tune`."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

import torch

from kitchen_core._base import variables
from kitchen_core._base.errors import BackendError
from kitchen_core._base.problem import Problem
from kitchen_core._cli import options
from kitchen_core._cli.benchmark.card import Card, quickest_float
from kitchen_core._cli.benchmark.result import KITCHEN
from kitchen_core._cli.benchmark.runner import peer_on
from kitchen_core._cli.shapes import MODELS
from kitchen_core._cli.tuner.contest import NotTimedError, Outcome, contest
from kitchen_core._cli.tuner.problems import problems_of
from kitchen_core._engine import tuning_file
from kitchen_core._engine.tuning_file import Tuned
from kitchen_core._engine.verification import summary
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import describe_variant

_RIVALS = {"eager": "the reference", "torch": "PyTorch", "peer": "comfy-kitchen"}


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "tune", help="time each way of running a model's layers, and keep the quickest"
    )
    parser.add_argument(
        "sources", nargs="+", metavar="MODEL", help=f"a checkpoint, a recorded .jsonl, or {', '.join(MODELS)}"
    )
    parser.add_argument(
        "--tokens", type=options.positive, help="rows of a linear (default: the model's usual)"
    )
    parser.add_argument("--rounds", type=options.positive, default=5, help="timings of each")
    add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = chosen_device(arguments.device)
    if device is None:
        raise SystemExit("kitchen tune needs a GPU, and torch sees none. `kitchen doctor` says why.")
    problems: dict[str, Problem] = {}
    for source in arguments.sources:
        try:
            problems |= {
                each.key: each for each in problems_of(source, arguments.tokens, quickest_float(device))
            }
        except (OSError, ValueError) as error:
            raise SystemExit(f"kitchen tune: MODEL is {source!r}: {error}") from None
    if not problems:
        raise SystemExit("kitchen tune: there is nothing in MODEL to tune")
    card, entries = Card(device), dict[str, Tuned]()
    try:
        with card.current(), torch.inference_mode(), peer_on(device) as (peer, about_peer):
            print(f"{tuning_file.card_of(device)}; {tuning_file.software_of(device)}; peer: {about_peer}")
            _tune([*problems.values()], card, peer, arguments.rounds, entries)
    finally:  # What was timed before an interruption is kept.
        if entries:
            _store(device, entries)
    return int(not entries)


def _tune(
    problems: Sequence[Problem], card: Card, peer: ModuleType | None, rounds: int, entries: dict[str, Tuned]
) -> None:
    for number, problem in enumerate(problems, 1):
        print(f"[{number}/{len(problems)}] {problem.key}", flush=True)
        try:
            outcome = contest(problem, card, peer, rounds)
        except NotTimedError as reason:
            print(f"  skipped: {reason}")
        except (torch.OutOfMemoryError, BackendError) as error:
            print(f"  skipped: {summary(error)}")
        else:
            entries[problem.key] = outcome.tuned
            print(_lines(outcome), flush=True)
        card.release_memory()


def _lines(outcome: Outcome) -> str:
    tuned, names = outcome.tuned, _RIVALS | {KITCHEN: "default"}
    gain = outcome.ms[KITCHEN] / tuned.ms[KITCHEN]
    verdict = (
        f"{describe_variant(tuned.variant)}, {gain:.2f}x the default" if tuned.variant else "the default"
    )
    quicker = [name for rival, name in _RIVALS.items() if tuned.loses_to(rival)]
    lines = [
        "ms: " + "; ".join(f"{names.get(name, name)} {ms:.3g}" for name, ms in outcome.ms.items()),
        *(f"without {names.get(name, name)}: {reason}" for name, reason in outcome.left_out.items()),
        f"our quickest: {verdict}" + (f". Quicker still: {', '.join(quicker)}" if quicker else ""),
    ]
    return "\n".join(f"  {line}" for line in lines)


def _store(device: Device, entries: dict[str, Tuned]) -> None:
    path = variables.tuning_file()
    try:
        try:
            cards = tuning_file.read(path)
        except tuning_file.NewerFormatError:
            raise
        except ValueError as error:
            aside = path.replace(path.with_name(f"{path.name}.damaged"))
            print(f"kitchen tune: {path} was moved to {aside}: {error}", file=sys.stderr)
            cards = {}
        sections = cards.setdefault(tuning_file.card_of(device), {})
        sections.setdefault(tuning_file.software_of(device), {}).update(entries)
        tuning_file.write(path, cards)
    except (OSError, tuning_file.NewerFormatError) as error:
        advice = f"Set {variables.TUNING} to another file"
        print(f"kitchen tune: the timings cannot be kept in {path}: {error}. {advice}.", file=sys.stderr)
    else:
        print(f"\nKept in {path}. Programs follow it from their next start.")
