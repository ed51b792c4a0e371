"""Kitchen's own calls in the model, and the times that users report for them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import kitchen_core
from simulator.timing import model
from simulator.timing.calls import Call
from simulator.timing.cards import CARDS, Card
from simulator.timing.fitting import fit
from simulator.timing.traces import Trace, trace

# The cards of a family have the same registers, so one target's code stands for all.
_TARGETS = {"gfx11": "gfx1100", "gfx12": "gfx1201"}


def trace_ours(card: Card, call: Call) -> list[Trace]:
    return trace(card, lambda: call(kitchen_core), _TARGETS[card.family])


def call_of(case: str) -> Call | None:
    """For a case of `kitchen report` that the model can time."""
    if found := re.fullmatch(r"gemm/rdna/(\d{1,5}x\d{1,5}x\d{1,5})", case):
        return Call.parse(f"int8_linear/{found[1]}")
    if found := re.fullmatch(r"attn/int8_attention/T(\d{1,5})-H(\d{1,3})-D(\d{1,3})", case):
        return Call.parse(f"int8_attention/{found[2]}x{found[1]}x{found[3]}")
    return None


def key_of(card: Card) -> str:
    """As `kitchen report` knows it."""
    return f"{card.target} {card.wgps}"


def _reported(path: Path) -> Iterator[tuple[Card, Call, float]]:
    report = json.loads(path.read_text(encoding="utf-8-sig"))
    if report["format"] != 1:
        raise ValueError(f"its format is {report['format']!r}, and must be 1")
    for device in report.get("devices", ()):
        like = [
            card
            for card in CARDS.values()
            if key_of(card) == f"{device['target']} {device['multiprocessors']}"
        ]
        card = next((card for card in like if card.name in device["name"]), like[0] if like else None)
        for row in device["times"] if card else ():
            if (call := call_of(row["case"])) and row["measured_ms"] > 0:
                yield card, call, row["measured_ms"]


def refit(reports: Sequence[Path]) -> dict[str, model.Fitted]:
    """For each family that the files of `kitchen report` cover. Their few times fit two numbers."""
    by_family: dict[str, list[tuple[list[Trace], float]]] = {}
    for path in reports:
        try:
            rows = list(_reported(path))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SystemExit(f"{path} is not a file of `kitchen report`: {error!r}") from None
        for card, call, ms in rows:
            by_family.setdefault(card.family, []).append((trace_ours(card, call), ms))
    if not by_family:
        raise SystemExit(f"the reports have no time on a card that is modelled: {', '.join(CARDS)}")
    return {
        family: fit(
            lambda numbers, points=points: [
                model.milliseconds(traces, numbers) / ms for traces, ms in points
            ],
            model.fitted(family),
            ["clock_share", "dram_share"],
        )
        for family, points in by_family.items()
    }
