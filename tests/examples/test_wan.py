"""The Wan example, at its smallest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "wan.py"


@pytest.mark.skipif(not os.environ.get("KITCHEN_TEST_ALL"), reason="it is slow: set KITCHEN_TEST_ALL=1")
def test_every_variant_stays_close():
    sizes = ["--frames=1", "--height=16", "--width=16", "--blocks=1", "--repeats=1"]
    done = subprocess.run([sys.executable, EXAMPLE, *sizes], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stock, *errors = map(float, re.findall(r"([\d.]+)%$", done.stdout, re.MULTILINE))
    assert stock == 0
    assert len(errors) == 8
    assert all(0 < error < 3 for error in errors)
