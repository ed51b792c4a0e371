"""The Wan example, at its smallest."""

import os
import re
import runpy
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from kitchen_core._engine.recorder import recording

EXAMPLE = Path(__file__).parents[2] / "examples" / "wan.py"


@pytest.fixture
def run(monkeypatch, capsys):
    """The errors that the example prints, in percent, and how often it called each op."""
    pytest.importorskip("diffusers")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--frames=1", "--repeats=1", *arguments])
        with recording() as calls:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        errors = re.findall(r"([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
        return list(map(float, errors)), Counter(call.op.name for call in calls)

    return run


def test_every_transformer_runs_what_it_names_and_stays_close(run):
    errors, ops = run("--only=transformer", "--height=320", "--width=320", "--blocks=1", "--heads=1")
    assert len(errors) == 5
    assert all(before != after for before, after in pairwise(errors))
    assert all(0 < error < 3 for error in errors)
    # A warm-up and one run. At 400 tokens the 512 of the text are in INT8 too.
    assert (ops["int8_attention"], ops["sol_attn"]) == (6, 2)


@pytest.mark.skipif(not os.environ.get("KITCHEN_TEST_ALL"), reason="it is slow: set KITCHEN_TEST_ALL=1")
def test_every_vae_stays_close(run):
    errors, ops = run("--only=vae", "--height=16", "--width=16")
    assert len(errors) == 3
    assert all(0 < error < 3 for error in errors)
    assert ops["fp16_conv3d"]
