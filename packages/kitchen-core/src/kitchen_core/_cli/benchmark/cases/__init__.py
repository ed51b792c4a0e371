"""The table of benchmarks. Each module here has a list `CASES`, as has each of `kitchen.benchmarks`."""

import importlib
import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase

from kitchen_core._base.bench_case import Case
from kitchen_core._machine import discovery


def select(patterns: Sequence[str] = ()) -> list[Case]:
    """The cases whose name holds any of the patterns, or all of them."""
    modules = [
        importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
    ]
    modules += discovery.load_all(discovery.BENCHMARKS)
    return [
        case
        for module in modules
        for case in module.CASES
        if any(fnmatchcase(case.name, f"*{pattern}*") for pattern in patterns or ["*"])
    ]
