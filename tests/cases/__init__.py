"""The table of cases. Each module here has a list `CASES`, and each case runs on every backend."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Case:
    function: Callable
    label: str
    # Makes the keyword arguments, as CPU tensors. The generator is seeded beforehand.
    arguments: Callable[[], dict]
    # verify(result, **arguments) asserts, against a formula that shares no code with the op.
    verify: Callable
    # Also goes through opcheck, whole-graph compilation, graph replay and awkward views.
    contract: bool = False
    # The arguments that the call overwrites.
    writes: tuple[str, ...] = ()


def table():
    """(module name, case) for every case."""
    for module in pkgutil.iter_modules(__path__):
        for case in getattr(importlib.import_module(f"cases.{module.name}"), "CASES", []):
            yield module.name, case


def parameters(keep=lambda case: True):
    return [
        pytest.param(case, id=f"{module}-{case.function.__name__}-{case.label}")
        for module, case in table()
        if keep(case)
    ]
