"""Machines on which GPU 0 is an integrated one, or one GPU crashes whatever touches it."""

import dataclasses
import re
import sys

import pytest

from kitchen_core import _cli
from kitchen_core._cli import benchmark, diagnosis
from kitchen_core._machine import discovery, platform


@pytest.fixture
def desktop(machine_of, wheel, monkeypatch):
    for name in diagnosis._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    machine = machine_of("gfx1030", "gfx1201")
    machine.cards[0] = dataclasses.replace(machine.cards[0], multiprocessors=1, memory_bytes=2**36)
    return machine


@pytest.mark.parametrize(
    ("options", "order"), [([], [1, 0]), (["--device", "0"], [0]), (["--device", "1"], [1])]
)
def test_selftest_begins_with_the_card_or_takes_the_one_named(desktop, wheel, capsys, options, order):
    assert _cli.main(["selftest", *options]) == 0
    assert list(dict.fromkeys(index for _, index in wheel.calls)) == order
    assert re.findall(r"^GPU (\d)", capsys.readouterr().out, re.MULTILINE) == list(map(str, order))


@pytest.mark.parametrize("command", ["selftest", "bench"])
@pytest.mark.parametrize("index", ["2", "-1"])
def test_a_gpu_that_is_not_there_is_refused(desktop, command, index):
    with pytest.raises(SystemExit, match=f"--device is {index}, and torch sees 2 GPUs"):
        _cli.main([command, f"--device={index}"])


@pytest.mark.parametrize(("options", "index"), [([], 1), (["--device", "0"], 0)])
def test_bench_takes_the_card_or_the_one_named(desktop, monkeypatch, options, index):
    monkeypatch.setattr(benchmark, "run", lambda _, device, **__: sys.exit(f"GPU {device.index}"))
    with pytest.raises(SystemExit, match=f"GPU {index}"):
        _cli.main(["bench", *options])


def test_a_crash_on_one_gpu_leaves_the_others_checked(request, capsys):
    if "gfx1201" not in request.config.getoption("--backends"):
        pytest.skip("gfx1201 is not being simulated")
    if not {"gfx1100", "gfx1201"} <= set(discovery.plugins["kitchen-quant"].index["built"]):
        pytest.skip("add gfx1100 and gfx1201 to KITCHEN_ARCHS")
    from core.crashing import CrashingMachine

    settings = {"profile": False, "instruction_limit": 10**8}
    with platform.installed(CrashingMachine(["gfx1100", "gfx1201"], None, **settings)):
        assert _cli.main(["selftest"]) == 1
    crashed, sound = capsys.readouterr().out.split("\nGPU 1:")
    family = discovery.kernels["quantize_int8_rowwise"][1].family
    assert re.search(rf"    {family}\b.*\n(.*\n)*  FAILED: the process crashed on this GPU", crashed)
    assert re.search(rf"{family} +ok ", sound)
    assert re.search(r"Checks passed: [1-9]\d*\. Failed: 1\.", sound)


@pytest.mark.parametrize(
    ("vendor", "in_force", "expected"),
    [
        ("hip", {}, {"HIP_VISIBLE_DEVICES": "1"}),
        ("hip", {"HIP_VISIBLE_DEVICES": "2, 0", "CUDA_VISIBLE_DEVICES": "5,6"}, {"HIP_VISIBLE_DEVICES": "0"}),
        ("hip", {"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "0,3"}, {"HIP_VISIBLE_DEVICES": "3"}),
        ("hip", {"ROCR_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "1"}),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, {"CUDA_VISIBLE_DEVICES": "GPU-b"}),
    ],
)
def test_a_gpus_own_process_sees_no_other(desktop, monkeypatch, vendor, in_force, expected):
    for name, value in in_force.items():
        monkeypatch.setenv(name, value)
    device = dataclasses.replace(desktop.cards[1], backend=vendor)
    assert platform.Platform().alone(device).variables == expected


def test_doctor_suggests_hiding_an_integrated_gpu(desktop, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    (note,) = diagnosis.diagnose()["notes"]
    assert "torch itself may crash" in note["reason"]
    assert note["fix"] == "export HIP_VISIBLE_DEVICES=1"
    desktop.cards[0] = dataclasses.replace(desktop.cards[0], multiprocessors=32)
    assert diagnosis.diagnose()["notes"] == []
