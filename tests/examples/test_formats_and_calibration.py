"""The examples of formats and of calibration, small and on the references."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_ALL"), reason="they download 88 MB: set KITCHEN_TEST_ALL=1"
)


def output_of(script, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_formats_reach_the_cosines_in_the_docs():
    printed = output_of("low_bit.py", "w4a8", "Q4_0")
    cosines = [float(cosine) for cosine in re.findall(r" (0\.\d{4})", printed)]
    assert cosines == pytest.approx([0.9676, 0.9427, 0.9417], abs=0.005)


def test_a_calibration_holds_on_other_photographs():
    _, error, work, *_ = map(
        float, re.findall(r"([\d.]+)%", output_of("calibrate.py", "0.1", "--side", "336"))
    )
    assert 5 < error <= 10
    assert work < 100
