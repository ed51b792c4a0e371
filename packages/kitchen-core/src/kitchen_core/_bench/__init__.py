"""The benchmark harness. `run([Case(...), ...])` also times cases that are in no table."""

from kitchen_core._bench.case import Case
from kitchen_core._bench.cases import select
from kitchen_core._bench.runner import ROUNDS, run

__all__ = ["ROUNDS", "Case", "run", "select"]
