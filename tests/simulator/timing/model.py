"""From traces to time. docs/timing-model.md gives each number's source."""

import json
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from families import multiplies
from simulator import native
from simulator.timing.traces import Trace

FITTED = Path(__file__).with_name("fitted.json")

_MULTIPLY_ADDS_PER_WMMA, _SIMDS_PER_WGP = 16**3, 4
_REQUEST_BYTES = 64
# Measured on an RX 9070 XT, and divided by its units and boost clock.
_LDS_BYTES_PER_CYCLE = 77  # of a CU
_L2_BYTES_PER_CYCLE = 75  # of a WGP
_INFINITY_CACHE_OVER_DRAM = 5825 / 640
_LAUNCH_SECONDS = 5e-6  # assumed
# Short workgroups are replayed for more rounds, since they take longer to fall out of step.
_REPLAYED_INSTRUCTIONS = 300_000


class Fitted(NamedTuple):
    """A family's four numbers."""

    clock_share: float  # the sustained clock over the boost clock
    dram_share: float  # of the nominal bandwidth
    register_cycles: float  # that arithmetic loses to each register loaded or stored
    slice_rate: float  # the bytes that all slices together serve in a cycle, for each WGP


class Assumed(NamedTuple):
    """What no published figure settles."""

    lds_latency: float = 82
    global_latency: float = 850


MIDDLE, QUICK, SLOW = Assumed(), Assumed(64, 500), Assumed(100, 1200)


def fitted(family: str) -> Fitted:
    return Fitted(**json.loads(FITTED.read_text())[family])


def wmma_cycles(target: str, element: str) -> float:
    """Of one SIMD, from the family's rate."""
    return _SIMDS_PER_WGP * _MULTIPLY_ADDS_PER_WMMA / multiplies(target)[element]


def cycles(trace: Trace, numbers: Fitted, assumed: Assumed = MIDDLE) -> float:
    """Of the WGP that gets the most workgroups."""
    return _cycles(trace, numbers.register_cycles, numbers.slice_rate, assumed)


@lru_cache(maxsize=64)
def _cycles(trace: Trace, register_cycles: float, slice_rate: float, assumed: Assumed) -> float:
    target, resident = trace.card.target, trace.resident
    costs = struct.pack(
        "8d",
        wmma_cycles(target, "i8"),
        wmma_cycles(target, "f16"),
        register_cycles,
        128 / _LDS_BYTES_PER_CYCLE,
        _REQUEST_BYTES / _L2_BYTES_PER_CYCLE,
        _REQUEST_BYTES / slice_rate,
        assumed.lds_latency,
        assumed.global_latency,
    )

    def replay(workgroups: int) -> float:
        return native.library().simReplay(trace.packed, costs, resident, workgroups)

    workgroups = -(-trace.workgroups // trace.card.wgps)
    rounds = max(2, int(_REPLAYED_INSTRUCTIONS / trace.summary.instructions / resident))
    # The first round and the partly filled last one, and then those with whole rounds between them.
    few = resident + workgroups % resident
    more = few + rounds * resident
    if workgroups <= few + more:
        return replay(workgroups)
    short, long = replay(few), replay(more)
    return long + (long - short) * (workgroups - more) / (more - few)


@dataclass(frozen=True)
class Estimate:
    """One launch. Whichever of the three takes longest sets its time."""

    replayed_ms: float
    infinity_cache_ms: float
    dram_ms: float

    @property
    def milliseconds(self) -> float:
        return 1e3 * _LAUNCH_SECONDS + max(self.replayed_ms, self.infinity_cache_ms, self.dram_ms)


def estimate(trace: Trace, numbers: Fitted | None = None, assumed: Assumed = MIDDLE) -> Estimate:
    card, summary = trace.card, trace.summary
    numbers = numbers or fitted(card.family)
    ms_for_a_byte_each = 1e3 * trace.workgroups / card.dram_bytes_per_second
    return Estimate(
        1e3 * cycles(trace, numbers, assumed) / (card.boost_hertz * numbers.clock_share),
        summary.infinity_cache_bytes * ms_for_a_byte_each / _INFINITY_CACHE_OVER_DRAM,
        summary.dram_bytes * ms_for_a_byte_each / numbers.dram_share,
    )


def milliseconds(traces: Iterable[Trace], numbers: Fitted | None = None, assumed: Assumed = MIDDLE) -> float:
    """Of launches that run one after another."""
    return sum(estimate(trace, numbers, assumed).milliseconds for trace in traces)
