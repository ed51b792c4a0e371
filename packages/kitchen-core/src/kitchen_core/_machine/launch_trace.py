"""Watches what a call allocates and launches, so that `replay` can repeat it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Trace:
    outputs: list[Tensor] = field(default_factory=list)
    # (launcher, device, arguments), as Platform.launch takes them.
    launches: list[tuple[Any, Any, Sequence[Any]]] = field(default_factory=list)
    # Every op so far ran on a kernel that is `replayable`.
    replayable: bool = True


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


@contextmanager
def tracing() -> Iterator[Trace]:
    previous, current.trace = current.trace, Trace()
    try:
        yield current.trace
    finally:
        current.trace = previous


def scratch(like: Tensor, size: int) -> Tensor:
    """Bytes on that tensor's device for a kernel's own use. A replay allocates them anew."""
    memory = like.new_empty(size, dtype=torch.uint8)
    if current.trace:
        current.trace.outputs.append(memory)
    return memory
