"""What `nox -s counts` runs. Each module here is one wheel's, and has a list `WORKLOADS`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from simulator.report import Report

RDNA = ("gfx1030", "gfx1100", "gfx1201")
WITH_MATRIX_UNIT = ("gfx1100", "gfx1201")


@dataclass(frozen=True)
class Budget:
    """Limits on the steady-state loop of a workload's kernel with the most matrix instructions."""

    vector_per_matrix: float
    lds_per_matrix: float = float("inf")
    bank_conflicts: float = 0
    waves_per_simd: float = 0  # at least

    def breaches(self, report: Report) -> Iterator[str]:
        if not report.loop or not report.loop.counts.matrix:
            yield "it has no loop with matrix instructions"
            return
        for name, found, limit in [
            ("vector instructions for each matrix one", report.per_matrix("vector"), self.vector_per_matrix),
            ("LDS instructions for each matrix one", report.per_matrix("lds"), self.lds_per_matrix),
            ("bank conflicts an iteration", report.loop.counts.bank_conflicts, self.bank_conflicts),
        ]:
            if found > limit:
                yield f"{found:.3f} {name}, and at most {limit:g} are allowed"
        if report.waves_per_simd < self.waves_per_simd:
            yield f"{report.waves_per_simd:g} waves a SIMD, and at least {self.waves_per_simd:g} are needed"


@dataclass(frozen=True)
class Workload:
    label: str
    # Makes CPU tensors and calls an op. Keep a real model's widths, and cut down its rows.
    call: Callable[[], Any]
    targets: Sequence[str] = RDNA
    # So few that the small problem gets a large one's tile.
    multiprocessors: int = 1
    budgets: Mapping[str, Budget] = field(default_factory=dict)  # by target


def table() -> Iterator[tuple[str, Workload]]:
    """Each workload, under a name such as `gemm/int8`."""
    for module in pkgutil.iter_modules(__path__):
        for workload in importlib.import_module(f"{__name__}.{module.name}").WORKLOADS:
            yield f"{module.name}/{workload.label}", workload
