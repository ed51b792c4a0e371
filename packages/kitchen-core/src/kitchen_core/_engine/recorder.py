"""Collects a thread's op calls, for `explain` and for tests."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from kitchen_core._engine import dispatch
from kitchen_core._engine.declaration import Declaration


class Call(NamedTuple):
    op: Declaration
    args: Sequence[Any]
    choice: dispatch.Choice


class _Recorder(threading.local):
    calls: list[Call] | None = None
    dry = False


current = _Recorder()


@contextmanager
def recording(*, dry: bool = False) -> Iterator[list[Call]]:
    """Collect this thread's op calls. If `dry`, they run nothing and return unwritten outputs."""
    previous = current.calls, current.dry
    calls: list[Call] = []
    current.calls, current.dry = calls, dry
    try:
        yield calls
    finally:
        current.calls, current.dry = previous


def is_recording() -> bool:
    return current.calls is not None
