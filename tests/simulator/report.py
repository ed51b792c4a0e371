"""What each kernel of a call costs: instructions, bytes, registers and occupancy."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import kitchen_core
from kitchen_core._engine.recorder import recording
from simulator.launches import KINDS, Counts, Launch
from simulator.loops import Loop, steady_state
from simulator.machine import simulate

_LARGE_REGISTER_FILE = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
_SIMDS_PER_WGP = 4
_WAVES_PER_SIMD = 16
_LDS_PER_WGP = 128 * 1024


def _waves(launch: Launch) -> int:
    return math.ceil(math.prod(launch.block) / 32)


def resident_workgroups(launch: Launch) -> int:
    """As many as one WGP's registers and LDS allow."""
    registers, granule = (1536, 24) if launch.target in _LARGE_REGISTER_FILE else (1024, 16)
    by_registers = min(_WAVES_PER_SIMD, registers // granule // math.ceil(max(launch.vgprs, 1) / granule))
    workgroups = _SIMDS_PER_WGP * by_registers // _waves(launch)
    if launch.lds_bytes:
        workgroups = min(workgroups, _LDS_PER_WGP // 1024 // math.ceil(launch.lds_bytes / 1024))
    return workgroups


def occupancy(launch: Launch) -> float:
    """Waves on each SIMD."""
    return resident_workgroups(launch) * _waves(launch) / _SIMDS_PER_WGP


def _row(label: str, counts: Counts) -> str:
    figures = (getattr(counts, name) for name in Counts.__dataclass_fields__)
    return f"  {label:<6}" + "".join(f"{round(figure, 1):>11.10g}" for figure in figures)


_HEADINGS = ("matrix", "vector", "LDS", "global", "scalar", "wait")
_HEADINGS += ("B read", "B written", "B of LDS", "conflicts", "misaligned")


@dataclass(frozen=True)
class Report:
    launch: Launch
    loop: Loop | None

    @classmethod
    def of(cls, launch: Launch) -> "Report":
        return cls(launch, steady_state(launch.profile))

    @property
    def waves_per_simd(self) -> float:
        return occupancy(self.launch)

    def per_matrix(self, kind: str) -> float:
        """Instructions of a kind for each matrix instruction in the loop. NaN if it has none."""
        counts = self.loop.counts if self.loop else Counts()
        return getattr(counts, kind) / counts.matrix if counts.matrix else math.nan

    def __str__(self) -> str:
        launch = self.launch
        lines = [
            f"{launch.kernel} on {launch.target}: grid {launch.grid}, {math.prod(launch.block)} threads, "
            f"{launch.vgprs} VGPRs, {launch.sgprs} SGPRs, {launch.lds_bytes} bytes of LDS, "
            f"{self.waves_per_simd:g} waves a SIMD",
            " " * 8 + "".join(f"{heading:>11}" for heading in _HEADINGS),
            _row("total", launch.counts),
        ]
        if self.loop:
            lines.append(_row("loop", self.loop.counts))
            if self.loop.counts.matrix:
                lines.append(
                    f"  for each matrix instruction in the loop: {self.per_matrix('vector'):.3f} vector, "
                    f"{self.per_matrix('lds'):.3f} LDS"
                )
        return "\n".join(lines)

    def mnemonics(self) -> str:
        """The loop's instructions by name, or those of a whole wave if there is no loop."""
        loop = self.loop or self._whole()
        return "\n".join(
            f"  {kind.rstrip('_')}: " + ", ".join(f"{count:.4g} {name}" for name, count in counted.items())
            for kind in KINDS
            if (counted := loop.mnemonics(kind))
        )

    def listing(self) -> str:
        """The same instructions in order, each with its runs and bank conflicts for one iteration."""
        loop = self.loop or self._whole()
        return "\n".join(
            f"  {line.address:6x} {line.tally.executed / loop.iterations:6.2f}  {line.text}"
            + (
                f"  ; {line.tally.bank_conflicts / loop.iterations:g} conflicts"
                * bool(line.tally.bank_conflicts)
            )
            for line in loop.body
        )

    def _whole(self) -> Loop:
        return Loop(self.launch.profile[0].tally.executed, self.launch.profile)


@contextmanager
def forced_kernels() -> Iterator[None]:
    """Every op inside must run its kernel."""
    with kitchen_core.use_backend("hip"), recording() as calls:
        yield
    for made in calls:
        if made.choice.backend != "hip":
            raise RuntimeError(f"{made.op.name} did not run its kernel: {made.choice.reason}")


def count(target: str, call: Callable[[], Any], multiprocessors: int | None = None) -> list[Report]:
    """Run `call` with the kernels forced, and report on each launch.

    With few `multiprocessors`, a small problem gets the tile that a large one would get on a real card.
    """
    with simulate(target, multiprocessors=multiprocessors, profile=True) as machine, forced_kernels():
        call()
    return [Report.of(launch) for launch in machine.launches]
