"""The block geometry of the row kernels: a pure function of the shape and the device. See csrc/rows.h."""

from functools import lru_cache
from typing import NamedTuple

from kitchen_core._sdk import ceil_div

# As in csrc/arguments.h.
SEGMENT = 256
MOST_THREADS = 512
QUANTIZER_RUN = 16
NORM_RUN = 8

# Rows times a team's lanes stay within a launch's 2^32 threads, and a row's byte offsets within 32 bits.
MOST_ROWS = MOST_WIDTH = 1 << 28

_WAVE = 32
_STRIPE = 64
# The widest row that the quantizer holds in registers all at once.
ONE_STEP_WIDTH = MOST_THREADS // (_STRIPE // QUANTIZER_RUN) * SEGMENT
# Rows share a block only up to this size: in a wider one, more waves wait at each barrier.
_SHARED_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4


class Plan(NamedTuple):
    rows: int
    # Padded to whole runs.
    width: int
    true_width: int
    teams_per_row: int
    rows_per_block: int
    threads: int


def plan_with(rows: int, width: int, run: int, teams_per_row: int, rows_per_block: int) -> Plan:
    threads = ceil_div(teams_per_row * rows_per_block * _STRIPE // run, _WAVE) * _WAVE
    return Plan(rows, ceil_div(width, run) * run, width, teams_per_row, rows_per_block, threads)


@lru_cache(maxsize=1024)
def plan_rows(rows: int, width: int, run: int, multiprocessors: int) -> Plan:
    """The width alone decides how a row is split, and so the order of its sums. The rest fills the waves."""
    team_lanes = _STRIPE // run
    segments = ceil_div(width, SEGMENT)
    teams = ceil_div(segments, ceil_div(segments, MOST_THREADS // team_lanes))
    # A short input keeps its rows apart, to reach every multiprocessor.
    most = min(
        _SHARED_THREADS // (teams * team_lanes), rows // (_BLOCKS_PER_MULTIPROCESSOR * multiprocessors)
    )
    plans = [plan_with(rows, width, run, teams, count) for count in range(1, max(1, most) + 1)]
    return min(plans, key=lambda plan: plan.threads / plan.rows_per_block)


def group_too_large(group_size: int) -> str | None:
    return f"the kernel rotates groups of up to {SEGMENT}, not {group_size}" if group_size > SEGMENT else None
