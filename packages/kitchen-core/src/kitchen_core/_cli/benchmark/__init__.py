"""The benchmark harness. `run([Case(...), ...])` also times cases that are in no table."""

from kitchen_core._base.bench_case import Case
from kitchen_core._cli.benchmark.cases import select
from kitchen_core._cli.benchmark.runner import ROUNDS, run

__all__ = ["ROUNDS", "Case", "run", "select"]
