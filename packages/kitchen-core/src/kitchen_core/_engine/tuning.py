"""The tuner's table, as a process follows it. Nothing here times anything."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kitchen_core._base import variables
from kitchen_core._engine import tuning_file
from kitchen_core._engine.declaration import Declaration, declared
from kitchen_core._engine.tuning_file import Cards, Tuned
from kitchen_core._engine.warning import warn_once
from kitchen_core._machine import platform
from kitchen_core._machine.platform import Device


class Table:
    """The user's file, read at the first call that could use it."""

    def __init__(self) -> None:
        self._by_device: dict[Device, dict[str, Tuned]] = {}

    def on(self, device: Device) -> dict[str, Tuned]:
        """By Problem.key."""
        if device not in self._by_device:
            self._by_device[device] = self._section(device)
        return self._by_device[device]

    @cached_property
    def _cards(self) -> Cards:
        try:
            return tuning_file.read(variables.tuning_file())
        except (OSError, ValueError) as error:
            ignore(str(error))
            return {}

    def _section(self, device: Device) -> dict[str, Tuned]:
        sections = self._cards.get(tuning_file.card_of(device))
        if not sections:
            return {}
        software = tuning_file.software_of(device)
        if software not in sections:
            ignore(f"it was not made with {software}")
        return sections.get(software, {})


class _Current(threading.local):
    # Shared by all threads, until one follows another.
    table = Table()


current = _Current()
_recorded: set[str] = set()


def ignore(reason: str) -> None:
    warn_once(f"Kitchen ignores {variables.tuning_file()}: {reason}. Run `kitchen tune` again, or delete it.")


@contextmanager
def following(table: Table) -> Iterator[None]:
    """In this thread."""
    previous, current.table = current.table, table
    try:
        yield
    finally:
        current.table = previous


def trial(device: Device, entries: dict[str, Tuned]) -> Table:
    """A table of just these entries."""
    table = Table()
    table._by_device[device] = entries
    return table


def lookup(op: Declaration, device: Device, args: Sequence[Any]) -> Tuned | None:
    entries = op.problem and current.table.on(device)
    problem = op.problem_of(args) if entries else None
    return entries.get(problem.key) if entries and problem else None


def torch_wins(op: str, *args: Any) -> bool:
    """Whether what a stock model runs in place of this call was timed, and is quicker."""
    device = None if torch.compiler.is_compiling() else platform.current.device_of(args[0])
    tuned = lookup(declared[op], device, args) if device else None
    return tuned is not None and tuned.loses_to("torch")


def torch_always_wins(layer: str, weight: torch.Tensor) -> bool:
    """The same for a `Problem.layer`, at every amount timed. A weight on the host is bound for a GPU."""
    machine = platform.current
    device = machine.device_of(weight) or next(iter(machine.devices()), None)
    entries = current.table.on(device) if device else {}
    timed = [tuned for key, tuned in entries.items() if key.startswith(f"{layer} ~")]
    return bool(timed) and all(tuned.loses_to("torch") for tuned in timed)


def record(op: Declaration, args: Sequence[Any]) -> None:
    """Under KITCHEN_RECORD, add a line for each new problem, at once: a server is seldom ended gently."""
    file = variables.record_file()
    problem = op.problem_of(args) if file else None
    if file and problem and problem.key not in _recorded:
        _recorded.add(problem.key)
        try:
            with Path(file).open("a", encoding="utf-8") as lines:
                print(json.dumps(problem._asdict()), file=lines)
        except OSError as error:
            warn_once(f"{variables.RECORD} cannot be written: {error}")
