"""What this wheel adds to `kitchen bench` and `kitchen tune`."""

from kitchen_models._benchmarks.cases import CASES
from kitchen_models._benchmarks.problems import problems_in

__all__ = ["CASES", "problems_in"]
