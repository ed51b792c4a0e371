"""Times that others have published for comfy-kitchen on real cards, and the model's answers for them."""

import csv
import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from simulator.timing import model
from simulator.timing.calls import Call
from simulator.timing.cards import CARDS
from simulator.timing.fitting import fit
from simulator.timing.model import MIDDLE, Assumed, Fitted
from simulator.timing.peer import trace_peer
from simulator.timing.traces import Trace

_START = Fitted(clock_share=0.85, dram_share=0.8, register_cycles=0.5, slice_rate=75)


@dataclasses.dataclass
class Point:
    """A row of published.csv."""

    use: str  # "fit" or "held out"
    card: str
    release: str
    call: str
    timed: str  # "call", "last launch", or "bytes" for a quantizer whose code is in no release
    kernel: str  # part of the last launch's name
    setting: str
    value: str
    unit: str
    source: str
    traces: Sequence[Trace] = ()

    def modelled(self, numbers: Fitted, assumed: Assumed = MIDDLE) -> float:
        """In the point's unit."""
        card = CARDS[self.card]
        product = math.prod(map(int, self.call.partition("/")[2].split("x")))
        if self.timed == "bytes":
            return 1e3 * 3 * product / (card.dram_bytes_per_second * numbers.dram_share)  # bf16 in, INT8 out
        if self.unit == "ops/CU/clock":
            return 2 * product / (2 * card.wgps) / model.cycles(self.traces[0], numbers, assumed)
        milliseconds = model.milliseconds(self.traces, numbers, assumed)
        return milliseconds if self.unit == "ms" else 2 * product / milliseconds / 1e9

    def ratio(self, numbers: Fitted, assumed: Assumed = MIDDLE) -> float:
        """The modelled time over the published one."""
        ratio = self.modelled(numbers, assumed) / float(self.value)
        return ratio if self.unit == "ms" else 1 / ratio


def points(use: str) -> list[Point]:
    """With their traces."""
    with Path(__file__).with_name("published.csv").open() as file:
        found = [Point(**row) for row in csv.DictReader(file) if row["use"] == use]
    with_code = (point for point in found if point.release)
    for (release, name, setting), run in itertools.groupby(
        with_code, lambda p: (p.release, p.card, p.setting)
    ):
        group, card = list(run), CARDS[name]
        if setting == "halved period":
            # No release has the large tile without its stagger at multiples of 4096. At an odd multiple of
            # 2048 it has none, and slices half as wide then crowd as the real ones did at 16384.
            card = dataclasses.replace(card, slice_bytes=card.slice_bytes // 2)
        # It takes the large tile only for a grid that is several times the card.
        told_wgps = 100_000 if setting == "smaller tile" else 0
        calls = [Call.parse(point.call) for point in group]
        for point, traces in zip(group, trace_peer(release, card, calls, told_wgps), strict=True):
            if point.kernel not in traces[-1].kernel:
                raise RuntimeError(f"{point.call} of {release} ran {traces[-1].kernel}, not {point.kernel}")
            point.traces = traces if point.timed == "call" else traces[-1:]
    return found


def fit_families() -> dict[str, Fitted]:
    """gfx11 has one time, which gives its clock. It takes its other three numbers from gfx12."""
    found = points("fit")

    def fitted(family: str, start: Fitted, free: Sequence[str]) -> Fitted:
        own = [point for point in found if CARDS[point.card].family == family]
        return fit(lambda numbers: [point.ratio(numbers) for point in own], start, free)

    gfx12 = fitted("gfx12", _START, Fitted._fields)
    return {"gfx11": fitted("gfx11", gfx12, ["clock_share"]), "gfx12": gfx12}
