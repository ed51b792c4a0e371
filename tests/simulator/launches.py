"""What the simulator records of a launch."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# In the order of sim::Kind. "wait" is waits, barriers and scheduling hints.
KINDS = ("matrix", "vector", "lds", "global_", "scalar", "wait")


class Tally(NamedTuple):
    executed: int
    taken: int  # times a branch was taken
    bytes_read: int
    bytes_written: int
    bank_conflicts: int
    misaligned: int


class Instruction(NamedTuple):
    address: int
    size: int
    branch_target: int
    text: str
    kind: str
    tally: Tally


@dataclass(frozen=True)
class Counts:
    """Instructions by kind, each counted once for a wave. On gfx10.3 a fragment's products are `matrix`."""

    matrix: float = 0
    vector: float = 0
    lds: float = 0
    global_: float = 0
    scalar: float = 0
    wait: float = 0
    bytes_read: float = 0  # of global memory, by vector instructions
    bytes_written: float = 0
    lds_bytes: float = 0
    bank_conflicts: float = 0  # extra LDS cycles
    misaligned: float = 0  # LDS or global accesses that are not naturally aligned: legal, but slower

    @classmethod
    def of(cls, tallies: Iterable[tuple[str, Tally]], per: int = 1) -> "Counts":
        sums = dict.fromkeys(cls.__dataclass_fields__, 0)
        for kind, tally in tallies:
            sums[kind] += tally.executed
            sums["bank_conflicts"] += tally.bank_conflicts
            sums["misaligned"] += tally.misaligned
            if kind == "lds":
                sums["lds_bytes"] += tally.bytes_read + tally.bytes_written
            else:
                sums["bytes_read"] += tally.bytes_read
                sums["bytes_written"] += tally.bytes_written
        return cls(**{name: total if per == 1 else total / per for name, total in sums.items()})


@dataclass(frozen=True)
class Launch:
    kernel: str
    target: str  # of the code object
    device: int
    stream: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    vgprs: int
    sgprs: int
    lds_bytes: int
    counts: Counts
    # Each instruction that ran, by address. Empty unless the machine has `profile=True`.
    profile: Sequence[Instruction]

    @classmethod
    def parse(cls, line: bytes) -> "Launch":
        fields = json.loads(line)
        kinds = [Tally(*tally) for tally in fields.pop("kinds")]
        fields["counts"] = Counts.of(zip(KINDS, kinds, strict=True))
        fields["grid"], fields["block"] = tuple(fields["grid"]), tuple(fields["block"])
        fields["profile"] = sorted(
            Instruction(*head, KINDS[kind], Tally(*tally)) for *head, kind, tally in fields["profile"]
        )
        return cls(**fields)
