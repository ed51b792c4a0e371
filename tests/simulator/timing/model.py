"""A model of a loop's share of the matrix peak, from its counts. docs/simulator.md states it in full."""

from dataclasses import dataclass

from families import multiplies
from simulator.report import Report

_LDS_BYTES_PER_CYCLE = 128
_SIMDS_PER_LDS = 2
_SIMDS_PER_WGP = 4
_MULTIPLY_ADDS_PER_WMMA = 16**3
# By the end of an instruction's name.
_ELEMENTS = {"iu8": "i8", "fp8": "e4m3", "f16": "f16", "bf16": "bf16"}


@dataclass(frozen=True)
class Card:
    name: str
    target: str  # whose counts stand for it
    compute_units: int
    hertz: float  # the boost clock
    bytes_per_second: float

    def peak(self, element: str) -> float:
        """Operations a second."""
        wgps = self.compute_units / 2
        return 2 * multiplies(self.target)[element] * wgps * self.hertz


RX_9070_XT = Card("RX 9070 XT", "gfx1201", 64, 2.97e9, 640e9)
RX_9060_XT = Card("RX 9060 XT", "gfx1201", 32, 3.13e9, 320e9)
RX_7900_XTX = Card("RX 7900 XTX", "gfx1100", 96, 2.5e9, 960e9)
CARDS = (RX_9070_XT, RX_7900_XTX)


def wmma_cycles(target: str, element: str) -> float:
    """Of one SIMD, from the family's rate."""
    return _SIMDS_PER_WGP * _MULTIPLY_ADDS_PER_WMMA / multiplies(target)[element]


@dataclass(frozen=True)
class Iteration:
    """What one wave executes in one turn of a loop."""

    target: str
    element: str
    matrix: float
    vector: float
    lds: float
    lds_bytes: float
    bank_conflicts: float = 0

    @classmethod
    def counted(cls, report: Report) -> "Iteration":
        assert report.loop
        elements = {_ELEMENTS[name.rpartition("_")[2]] for name in report.loop.mnemonics("matrix")}
        if len(elements) != 1:
            raise ValueError(
                f"the model needs one type of WMMA operand, and {report.launch.kernel} has {elements}"
            )
        loop = report.loop.counts
        return cls(
            report.launch.target,
            *elements,
            loop.matrix,
            loop.vector,
            loop.lds,
            loop.lds_bytes,
            loop.bank_conflicts,
        )

    @classmethod
    def static(cls, target: str, element: str, matrix: int, vector: int, lds: int) -> "Iteration":
        """Each LDS instruction is taken to move 16 bytes a lane, with no conflict."""
        return cls(target, element, matrix, vector, lds, lds * 16 * 32)

    def shares(self) -> tuple[float, float]:
        """Of the peak: with LDS time hidden behind arithmetic, and with it added."""
        matrix = self.matrix * wmma_cycles(self.target, self.element)
        lds = _SIMDS_PER_LDS * (self.lds_bytes / _LDS_BYTES_PER_CYCLE + self.bank_conflicts)
        return matrix / max(matrix + self.vector, lds), matrix / (matrix + self.vector + lds)


# comfy-kitchen 0.2.44: static counts of the main loop for each workload, its best where it has several.
PEER = {
    (workload, target): Iteration.static(target, *counts)
    for workload, target, *counts in [
        ("gemm/int8", "gfx1201", "i8", 64, 22, 30),
        ("gemm/fp16", "gfx1201", "f16", 32, 61, 32),
        ("vae/conv3d-128-to-128", "gfx1201", "f16", 32, 383, 32),
        ("attn/sol_attn", "gfx1201", "i8", 64, 735, 68),
        ("attn/int8_attention", "gfx1201", "i8", 64, 387, 38),
        ("gemm/int8", "gfx1100", "i8", 64, 77, 56),
        ("vae/conv3d-128-to-128", "gfx1100", "f16", 32, 399, 56),
        ("attn/sol_attn", "gfx1100", "i8", 64, 777, 98),
        ("attn/int8_attention", "gfx1100", "i8", 64, 553, 69),
    ]
}


@dataclass(frozen=True)
class Timing:
    """A time that comfy-kitchen has published."""

    label: str
    card: Card
    workload: str
    operations: float
    other_bytes: float  # moved by a kernel that runs before the loop's
    milliseconds: float

    def modelled(self, iteration: Iteration) -> list[float]:
        """Milliseconds, for each of the two shares."""
        at_peak = self.operations / self.card.peak(iteration.element)
        before = self.other_bytes / self.card.bytes_per_second
        return [1e3 * (before + at_peak / share) for share in iteration.shares()]


PUBLISHED = [
    Timing(
        "ConvRot `int8_linear`, 12544 x 3072 to 9216",
        RX_9070_XT,
        "gemm/int8",
        2 * 12544 * 3072 * 9216,
        3 * 12544 * 3072,
        3.918,
    ),
    Timing(
        "conv3d, 128 channels, 5 x 258 x 258",
        RX_9060_XT,
        "vae/conv3d-128-to-128",
        2 * 3 * 256**2 * 27 * 128**2,
        0,
        5.3,
    ),
]
