"""What `nox -s counts` runs. Each module here has a list `WORKLOADS`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from simulator.report import Report

RDNA = ("gfx1030", "gfx1100", "gfx1201")
WITH_MATRIX_UNIT = ("gfx1100", "gfx1201")
# How far a limit on instructions may lie above their count. A looser one would catch nothing.
SLACK = 1.2


def above(name: str, found: float, limit: float) -> Iterator[str]:
    if found > limit:
        yield f"{found:.4g} {name}, and at most {limit:g} are allowed"


def apart(name: str, found: float, limit: float) -> Iterator[str]:
    """For a limit that follows our own count: it may be neither passed nor left far behind."""
    yield from above(name, found, limit)
    if limit > SLACK * found:
        yield f"{found:.4g} {name}, so the limit of {limit:g} is loose: make it {1.05 * found:.3g}"


def too_few_waves(report: Report, least: float) -> Iterator[str]:
    if report.waves_per_simd < least:
        yield f"{report.waves_per_simd:g} waves a SIMD, and at least {least:g} are needed"


@dataclass(frozen=True)
class Budget:
    """Limits on the steady-state loop of a workload's kernel with the most matrix instructions."""

    vector_per_matrix: float
    lds_per_matrix: float
    bank_conflicts: float = 0
    waves_per_simd: float = 0  # at least
    whole_vector_per_matrix: float | None = None  # over the whole kernel

    def breaches(self, report: Report) -> Iterator[str]:
        if not report.loop or not report.loop.counts.matrix:
            yield "it has no loop with matrix instructions"
            return
        each = "instructions for each matrix one"
        yield from apart(f"vector {each}", report.per_matrix("vector"), self.vector_per_matrix)
        yield from apart(f"LDS {each}", report.per_matrix("lds"), self.lds_per_matrix)
        yield from apart(
            "bank conflicts an iteration", report.loop.counts.bank_conflicts, self.bank_conflicts
        )
        yield from too_few_waves(report, self.waves_per_simd)
        if self.whole_vector_per_matrix:
            counts = report.launch.counts
            found = counts.vector / counts.matrix
            yield from apart(f"vector {each} in the whole kernel", found, self.whole_vector_per_matrix)


@dataclass(frozen=True)
class LaunchBudget:
    """For a workload with no matrix loop: a limit on all the arithmetic of its busiest launch."""

    instructions: int

    def breaches(self, report: Report) -> Iterator[str]:
        counts = report.launch.counts
        yield from apart("vector and matrix instructions", counts.vector + counts.matrix, self.instructions)


def loop_budgets(*limits: tuple[float, float], waves: float = 4) -> dict[str, Budget]:
    """From the (vector, LDS) instructions for a matrix one, on each of RDNA."""
    return {target: Budget(*pair, waves_per_simd=waves) for target, pair in zip(RDNA, limits, strict=True)}


def launch_budgets(*limits: int) -> dict[str, LaunchBudget]:
    return {target: LaunchBudget(limit) for target, limit in zip(RDNA, limits, strict=True)}


@dataclass(frozen=True)
class Workload:
    label: str
    # Makes CPU tensors and calls an op. Keep a real model's widths, and cut down its rows.
    call: Callable[[], Any]
    targets: Sequence[str] = RDNA
    # So few that the small problem gets a large one's tile.
    multiprocessors: int = 1
    # For each target. A budget is anything with `breaches(report)`.
    budgets: Mapping[str, Any] = field(default_factory=dict)


def table() -> Iterator[tuple[str, Workload]]:
    """Each workload, under a name such as `gemm/int8`."""
    for module in pkgutil.iter_modules(__path__):
        for workload in importlib.import_module(f"{__name__}.{module.name}").WORKLOADS:
            yield f"{module.name}/{workload.label}", workload
