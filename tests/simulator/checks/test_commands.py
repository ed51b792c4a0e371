"""run.py and counts.py, as a user starts them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("kitchen_quant")

SCRIPT = """
import sys, torch, kitchen_core
codes = kitchen_core.quantize_per_tensor_fp8(torch.full((64,), 3.0), torch.tensor(2.0))
print(codes.float().unique().item(), sys.argv[1:])
"""


def run(tool, *arguments, folder=None):
    command = [sys.executable, Path(__file__).parents[1] / tool, *arguments]
    environment = os.environ | {"KITCHEN_STRICT": "1"}
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)


@pytest.mark.parametrize(
    ("program", "ending", "status"),
    [(["script.py"], "", 0), (["-m", "script"], "sys.exit(7)", 7), (["script.py"], "1 / 0", 1)],
)
def test_a_script_runs_on_the_kernels(tmp_path, program, ending, status):
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    result = run("run.py", "gfx1201,gfx90c", *program, "--flag", "x", folder=tmp_path)
    assert result.stdout == "1.5 ['--flag', 'x']\n", result.stderr
    assert (result.returncode, result.stderr.splitlines()[-1]) == (status, "launches: 1")


def test_strict_mode_raises_on_a_device_without_kernels(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run("run.py", "gfx90c", tmp_path / "script.py")
    assert "NoCapableBackendError" in result.stderr
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "launches: 0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "TARGET"), (["sm_90", "x.py"], "must name AMD targets"), (["gfx1201", "x.py"], "no script x.py")],
)
def test_bad_command_lines(arguments, message):
    result = run("run.py", *arguments)
    assert result.returncode
    assert message in result.stderr


def test_selftest_reaches_each_of_several_devices():
    """Each is checked in a process of its own, which must find the simulator."""
    result = run("run.py", "gfx90c,gfx906", "-m", "kitchen_core", "selftest")
    assert "GPU 1" in result.stdout
    assert "crashed" not in result.stdout


def test_counts_are_printed():
    result = run("counts.py", "quant/fp8", "--targets", "gfx1201")
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("== quant/fp8", "VGPRs", "waves a SIMD", "total"))
