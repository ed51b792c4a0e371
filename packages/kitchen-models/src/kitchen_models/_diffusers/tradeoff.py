"""Error against work, for the calls of attention that `calibrate` measured."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from kitchen_models._allocation import Option, allocate
from kitchen_models._attention_settings import DENSE, EXACT, Attention, Choice

TAUS = (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
# Dense INT8 attention is 1, and a sparse call its share of exact blocks. Routing adds a little, and 16-bit
# products take twice as long where INT8 is chosen at all.
_ROUTING_WORK, _EXACT_WORK = 0.03, 2.0
# Other prompts give other activations, so this much of the budget is used.
_USED = 0.9
_WIDTH, _HEIGHT = 60, 12

# A layer and a phase.
Cell = tuple[str, int]


class Measured(NamedTuple):
    layer: str
    time: float
    products: int
    # Relative to the dense result: at each of TAUS, and then in dense INT8.
    squared_errors: list[float]
    shares: list[float]


class Point(NamedTuple):
    work: float
    error: float


def point_of(options: Iterable[Option]) -> Point:
    costs, errors, _ = zip(*options, strict=True)
    return Point(sum(costs), math.sqrt(sum(errors)))


class Tradeoff:
    def __init__(self, calls: Sequence[Measured], phases: int) -> None:
        # Time runs the way that most steps take: the others start a new generation.
        rises = sum((a.time < b.time) - (a.time > b.time) for a, b in pairwise(calls))
        steps = sorted({call.time for call in calls}, reverse=rises <= 0)
        phases = min(phases, len(steps))
        starts = (len(steps) * phase // phases for phase in range(1, phases))
        # Halfway between two steps, so that no rounding moves one.
        between = [(steps[start - 1] + steps[start]) / 2 for start in starts]
        self.times = (steps[0], *between, steps[-1]) if between else ()
        self._phases = phases
        phase_at, products = Attention(times=self.times).phase_at, sum(call.products for call in calls)

        sums: dict[Cell, list[list[float]]] = defaultdict(lambda: [[0.0, 0.0] for _ in range(len(TAUS) + 2)])
        for call in calls:
            works = *(share + _ROUTING_WORK for share in call.shares), 1.0, _EXACT_WORK
            for own, work, error in zip(
                sums[call.layer, phase_at(call.time)], works, (*call.squared_errors, 0), strict=True
            ):
                own[0] += work * call.products / products
                own[1] += error / len(calls)
        self.table = {
            cell: [
                Option(work, error, choice)
                for (work, error), choice in zip(own, (*TAUS, DENSE, EXACT), strict=True)
            ]
            for cell, own in sums.items()
        }

    def uniform(self) -> dict[Choice, Point]:
        """With one choice for all."""
        return {same[0].value: point_of(same) for same in zip(*self.table.values(), strict=True)}

    def within(self, error: float) -> dict[Cell, Option]:
        low, high, best = 0.0, _EXACT_WORK, {cell: options[-1] for cell, options in self.table.items()}
        for _ in range(16):
            chosen = allocate(self.table, spare := (low + high) / 2)
            if point_of(chosen.values()).error <= _USED * error:
                best, high = chosen, spare
            else:
                low = spare
        return best

    def layers(self, chosen: Mapping[Cell, Option]) -> dict[str, tuple[Choice, ...]]:
        """A layer that a phase never called stays dense there."""
        return {
            name: tuple(
                chosen[name, phase].value if (name, phase) in chosen else DENSE
                for phase in range(self._phases)
            )
            for name, _ in self.table
        }

    def plot(self, chosen: Mapping[Cell, Option]) -> str:
        """For a terminal, up to the work of dense INT8 attention."""
        own, uniform = point_of(chosen.values()), self.uniform().values()
        frontier = [point_of(allocate(self.table, column / _WIDTH).values()) for column in range(_WIDTH)]
        top = max(point.error for point in (*uniform, own)) or 1.0
        rows = [[" "] * (_WIDTH + 1) for _ in range(_HEIGHT + 1)]
        for mark, points in ((".", frontier), ("o", uniform), ("#", [own])):
            for work, error in points:
                if work <= 1 + 1e-9 and error <= top:
                    rows[round(_HEIGHT * (1 - error / top))][round(_WIDTH * work)] = mark
        lines = [
            f"{top * (1 - index / _HEIGHT):6.1%} |{''.join(row).rstrip()}" for index, row in enumerate(rows)
        ]
        return "\n".join(
            [
                " error    o one tau for all    . calibrated    # chosen",
                *lines,
                f"       +{'-' * (_WIDTH + 1)}",
                f"        0{'work, as a share of dense INT8':^{_WIDTH - 1}}1",
                f"chosen: an error of {own.error:.1%}, with {own.work:.0%} of the work",
            ]
        )
