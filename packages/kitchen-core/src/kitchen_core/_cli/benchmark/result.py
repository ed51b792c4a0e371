"""What is found out about a benchmark case."""

import statistics
from dataclasses import dataclass, field

from kitchen_core._base.bench_case import Case
from kitchen_core._cli.benchmark.profile import Profile

KITCHEN, PEER, PORTABLE = "kitchen", "peer", "portable"


@dataclass
class Timing:
    """One contender in one case."""

    rounds_ms: list[float]
    # Above what the inputs take.
    peak_bytes: int
    # ||first output - Kitchen's|| / ||Kitchen's|| over a sample, where the two have one shape.
    difference: float | None = None
    # The GPU had to wait for the host, so the times hold some of the host's.
    waited: bool = False
    # The GPU's events gave an impossible time in some round, so the host's clock stood in.
    by_host: bool = False
    # Which of PyTorch's attention backends it ran, if any.
    attention: str | None = None

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms)


@dataclass
class Result:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    # The reason, by contender.
    skipped: dict[str, str] = field(default_factory=dict)
    # Each of Kitchen's ops that ran, and its backend.
    backends: dict[str, str] = field(default_factory=dict)
    # Of Kitchen, for a whole model.
    profile: Profile | None = None
    # One of Kitchen's ops raised.
    failed: bool = False

    def speedups(self) -> dict[str, float]:
        """Each other contender's time over Kitchen's."""
        ours = self.timings.get(KITCHEN)
        return {
            name: timing.ms / ours.ms for name, timing in self.timings.items() if ours and name != KITCHEN
        }
