"""Traces the launches of a call at full size. No tensor is read or written, so empty ones will do."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simulator import native
from simulator.launches import Launch
from simulator.machine import Machine, simulate
from simulator.report import forced_kernels, resident_workgroups
from simulator.timing.cards import Card


class Summary(NamedTuple):
    """Means for one workgroup, as in src/timing/trace.h."""

    l2_bytes: float
    infinity_cache_bytes: float
    dram_bytes: float
    crowding: float  # the busiest slice's requests over the mean slice's
    matrix: float
    vector: float
    instructions: float


@dataclass(frozen=True)
class Trace:
    card: Card
    kernel: str
    workgroups: int
    resident: int  # on one WGP
    packed: bytes = field(repr=False)

    @property
    def summary(self) -> Summary:
        return Summary(*struct.unpack_from(f"{len(Summary._fields)}d", self.packed))


def _take(card: Card, launch: Launch) -> Trace:
    start = ctypes.c_void_p()
    size = native.library().simTakeTrace(ctypes.byref(start))
    packed = ctypes.string_at(start, size)
    return Trace(card, launch.kernel, math.prod(launch.grid), resident_workgroups(launch), packed)


@contextmanager
def tracing(card: Card, target: str | None = None) -> Iterator[tuple[Machine, list[Trace]]]:
    """A machine that plays `card`, with the code of `target`. The list is filled when the context ends."""
    traces: list[Trace] = []
    with simulate(target or card.target, multiprocessors=card.wgps) as machine:
        caches = (card.wgps, card.l2_bytes, card.infinity_cache_bytes, card.slices, card.slice_bytes)
        native.library().simTrace(struct.pack("5Q", *caches))
        yield machine, traces
        traces += [_take(card, launch) for launch in machine.launches]


def trace(card: Card, call: Callable[[], Any], target: str | None = None) -> list[Trace]:
    """The launches that `call` makes with Kitchen's kernels forced."""
    with tracing(card, target) as (_, traces), forced_kernels():
        call()
    return traces
