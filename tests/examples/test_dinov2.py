"""The DINOv2 example, small and on the references."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "dinov2.py"


@pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_ALL"), reason="it downloads 88 MB: set KITCHEN_TEST_ALL=1"
)
def test_int8_stays_close_to_the_float_model():
    command = [sys.executable, EXAMPLE, "--side", "336", "--device", "cpu", "--tau", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    dense, sparse = map(float, re.findall(r"^INT8 .* ([01]\.\d{5}) ", done.stdout, re.MULTILINE))
    assert 0.999 <= dense < 1
    assert 0.9 < sparse < dense
