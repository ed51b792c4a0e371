import json
import os
from pathlib import Path

import pytest

from simulator import workloads
from simulator.timing import model
from simulator.timing.model import Iteration


@pytest.mark.parametrize(
    ("card", "fp16", "int8"),
    [(model.RX_9070_XT, 195, 389), (model.RX_9060_XT, 103, 205), (model.RX_7900_XTX, 123, 123)],
)
def test_the_peaks_are_the_cards_rated_ones(card, fp16, int8):
    assert [round(card.peak(element) / 1e12) for element in ("f16", "i8")] == [fp16, int8]


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_the_cycles_are_amds(target):
    if not (folder := os.environ.get("KITCHEN_WMMA_TABLES")):
        pytest.skip("KITCHEN_WMMA_TABLES does not name a folder of AMD's lane layouts")
    tables = json.loads(Path(folder, "index.json").read_text())["tables"]
    for instruction, element in [("f32_16x16x16_f16", "f16"), ("i32_16x16x16_iu8", "i8")]:
        entry = tables[f"{target[:5]}_w32_v_wmma_{instruction}.csv"]
        assert (entry["cycles"], entry["coexecutes_with_valu"]) == (model.wmma_cycles(target, element), False)


@pytest.mark.parametrize(
    ("iteration", "shares"),
    [
        (Iteration.static("gfx1201", "i8", 64, 0, 0), (1, 1)),
        (Iteration.static("gfx1201", "i8", 10, 20, 0), (0.8, 0.8)),
        (Iteration.static("gfx1100", "i8", 10, 0, 10), (1, 0.8)),
        (Iteration.static("gfx1201", "f16", 1, 0, 8), (0.25, 0.2)),
        (Iteration("gfx1201", "i8", 1, 0, 1, 128, bank_conflicts=3), (1, 0.5)),
    ],
)
def test_shares(iteration, shares):
    assert iteration.shares() == pytest.approx(shares)


def test_a_time_is_arithmetic_plus_memory():
    card = model.RX_7900_XTX
    timing = model.Timing("", card, "", card.peak("i8") / 1000, card.bytes_per_second / 500, 0)
    assert timing.modelled(Iteration.static("gfx1100", "i8", 10, 0, 10)) == pytest.approx([3, 3.25])


def test_the_model_never_asks_more_time_than_a_real_card_took():
    for timing in model.PUBLISHED:
        assert max(timing.modelled(model.PEER[timing.workload, timing.card.target])) < timing.milliseconds


def test_each_of_the_peers_loops_has_a_budgeted_workload():
    assert set(model.PEER) <= {
        (name, target) for name, entry in workloads.table() for target in entry.budgets
    }
