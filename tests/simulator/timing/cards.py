"""The cards that are modelled, by their makers' figures."""

from dataclasses import dataclass

from families import ISA

MIB = 1 << 20


@dataclass(frozen=True)
class Card:
    name: str
    target: str
    wgps: int
    boost_hertz: float
    dram_bytes_per_second: float
    l2_bytes: int
    infinity_cache_bytes: int
    # Their product is the row stride whose multiples were reported slow. For gfx1100 it is an assumption.
    slices: int = 16
    slice_bytes: int = 256

    @property
    def family(self) -> str:
        return ISA[self.target]


CARDS = {
    card.name: card
    for card in [
        Card("RX 9070 XT", "gfx1201", 32, 2.97e9, 640e9, 8 * MIB, 64 * MIB),
        Card("Radeon AI PRO R9700", "gfx1201", 32, 2.92e9, 640e9, 8 * MIB, 64 * MIB),
        Card("RX 9060 XT", "gfx1200", 16, 3.13e9, 320e9, 4 * MIB, 32 * MIB),
        Card("RX 7900 XTX", "gfx1100", 48, 2.5e9, 960e9, 6 * MIB, 96 * MIB),
        Card("Radeon 8060S", "gfx1151", 20, 2.9e9, 256e9, 2 * MIB, 32 * MIB, slices=8),
    ]
}
