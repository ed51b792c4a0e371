"""A model of a loop's share of the matrix peak, from its counts. docs/simulator.md states it in full."""

from dataclasses import dataclass

from simulator.report import Report

_LDS_BYTES_PER_CYCLE = 128
_SIMDS_PER_LDS = 2
_OPERATIONS_PER_WMMA = 2 * 16**3


@dataclass(frozen=True)
class Card:
    name: str
    target: str  # whose counts stand for it
    compute_units: int
    hertz: float  # the boost clock
    bytes_per_second: float

    def peak(self, element_bits: int) -> float:
        """Operations a second."""
        return (
            2
            * self.compute_units
            * self.hertz
            * _OPERATIONS_PER_WMMA
            / wmma_cycles(self.target, element_bits)
        )


RX_9070_XT = Card("RX 9070 XT", "gfx1201", 64, 2.97e9, 640e9)
RX_9060_XT = Card("RX 9060 XT", "gfx1201", 32, 3.13e9, 320e9)
RX_7900_XTX = Card("RX 7900 XTX", "gfx1100", 96, 2.5e9, 960e9)
CARDS = (RX_9070_XT, RX_7900_XTX)


def wmma_cycles(target: str, element_bits: int) -> int:
    """From AMD's matrix instruction calculator."""
    return {8: 8, 16: 16}[element_bits] if target.startswith("gfx12") else 32


@dataclass(frozen=True)
class Iteration:
    """What one wave executes in one turn of a loop."""

    target: str
    element_bits: int
    matrix: float
    vector: float
    lds: float
    lds_bytes: float
    bank_conflicts: float = 0

    @classmethod
    def counted(cls, report: Report) -> "Iteration":
        assert report.loop
        widths = {16 if name.endswith("f16") else 8 for name in report.loop.mnemonics("matrix")}
        if len(widths) != 1:
            raise ValueError(
                f"the model needs one width of WMMA operand, and {report.launch.kernel} has {widths}"
            )
        loop = report.loop.counts
        return cls(
            report.launch.target,
            *widths,
            loop.matrix,
            loop.vector,
            loop.lds,
            loop.lds_bytes,
            loop.bank_conflicts,
        )

    @classmethod
    def static(cls, target: str, element_bits: int, matrix: int, vector: int, lds: int) -> "Iteration":
        """Each LDS instruction is taken to move 16 bytes a lane, with no conflict."""
        return cls(target, element_bits, matrix, vector, lds, lds * 16 * 32)

    def shares(self) -> tuple[float, float]:
        """Of the peak: with LDS time hidden behind arithmetic, and with it added."""
        matrix = self.matrix * wmma_cycles(self.target, self.element_bits)
        lds = _SIMDS_PER_LDS * (self.lds_bytes / _LDS_BYTES_PER_CYCLE + self.bank_conflicts)
        return matrix / max(matrix + self.vector, lds), matrix / (matrix + self.vector + lds)


# comfy-kitchen 0.2.44: static counts of the main loop for each workload, its best where it has several.
PEER = {
    (workload, target): Iteration.static(target, *counts)
    for workload, target, *counts in [
        ("gemm/int8", "gfx1201", 8, 64, 22, 30),
        ("gemm/fp16", "gfx1201", 16, 32, 61, 32),
        ("vae/conv3d-128-to-128", "gfx1201", 16, 32, 383, 32),
        ("attn/sol_attn", "gfx1201", 8, 64, 735, 68),
        ("attn/int8_attention", "gfx1201", 8, 64, 387, 38),
        ("gemm/int8", "gfx1100", 8, 64, 77, 56),
        ("vae/conv3d-128-to-128", "gfx1100", 16, 32, 399, 56),
        ("attn/sol_attn", "gfx1100", 8, 64, 777, 98),
        ("attn/int8_attention", "gfx1100", 8, 64, 553, 69),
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
        at_peak = self.operations / self.card.peak(iteration.element_bits)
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
