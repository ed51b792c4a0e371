"""`explain`: what a call would run, and why."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kitchen_core._base.checks import refuse
from kitchen_core._engine.recorder import recording


@dataclass(frozen=True)
class Step:
    """One of the ops that a call consists of."""

    op: str
    backend: str
    reason: str
    fallback: bool


@dataclass(frozen=True)
class Explanation:
    steps: tuple[Step, ...]

    @property
    def backend(self) -> str:
        """The backend's name. If the steps differ, their names joined with "+"."""
        return "+".join(dict.fromkeys(step.backend for step in self.steps))

    @property
    def fallback(self) -> bool:
        """Whether the call would warn, or raise under KITCHEN_STRICT."""
        return any(step.fallback for step in self.steps)

    def __str__(self) -> str:
        return "\n".join(f"{step.op}: {step.backend} ({step.reason})" for step in self.steps)


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which backend would run `op(*args, **kwargs)` and why, without running it.

    `op` is one of Kitchen's functions, or its name. Bad arguments raise as they would in the call.
    """
    function = getattr(sys.modules["kitchen_core"], op, None) if isinstance(op, str) else op
    if not callable(function):
        refuse("explain", "op", repr(op), "one of Kitchen's ops, or its name")
    with recording(dry=True) as calls:
        function(*args, **kwargs)
    return Explanation(
        tuple(Step(op.name, choice.backend, choice.reason, choice.fallback) for op, _, choice in calls)
    )
