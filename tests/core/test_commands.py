"""`kitchen doctor` and `kitchen demo`, and the commands that doctor offers as fixes."""

import json
import re
import shlex
import sys

import pytest
import torch

from kitchen_core import _cli
from kitchen_core._cli import demo, diagnosis
from kitchen_core._engine.declaration import declared
from kitchen_core._machine import install_commands, platform


def doctor(capsys):
    assert _cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert _cli.main(["doctor"]) == 0
    return report, capsys.readouterr().out


def test_doctor_explains_every_op_on_every_device(machine_of, wheel, capsys):
    machine_of("gfx90c", "gfx1201", "gfx1103")
    report, text = doctor(capsys)
    assert report["wheels"]["kitchen-quant"]["targets"] == ["gfx1030", "gfx1100", "gfx1201", "sm_90"]
    unknown, card, unbuilt = (device["ops"] for device in report["devices"])
    assert set(card) == set(declared)
    assert card["quantize_per_tensor_fp8"]["backend"] == "hip"
    assert card["sol_attn"]["reason"] == "kitchen-attn is not installed"
    assert unknown["quantize_per_tensor_fp8"]["reason"] == "Kitchen has no kernels for gfx90c"
    assert "gfx1103" in unbuilt["quantize_per_tensor_fp8"]["fix"]
    for fix in [card["sol_attn"]["fix"], unbuilt["quantize_per_tensor_fp8"]["fix"]]:
        assert f"fix: {fix}\n" in text


def test_doctor_reports_a_posing_gpu(machine, monkeypatch, capsys):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    report, text = doctor(capsys)
    assert "HSA_OVERRIDE_GFX_VERSION=11.0.0" in text
    assert "does not need it" in report["notes"][0]["reason"]


@pytest.mark.parametrize(
    ("hip", "cuda", "has_kfd", "hidden", "reason"),
    [
        (None, None, True, False, "CPU build"),
        (None, "13.0", True, False, "cannot use an AMD GPU"),
        (None, "13.0", False, False, "CUDA build sees no GPU"),
        ("7.1", None, False, False, "ROCm build sees no GPU"),
        ("7.1", None, True, True, "with HIP_VISIBLE_DEVICES='9'"),
    ],
)
def test_doctor_says_why_there_is_no_gpu(
    machine_of, monkeypatch, tmp_path, hip, cuda, has_kfd, hidden, reason
):
    machine_of()
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(diagnosis, "_KFD", tmp_path if has_kfd else tmp_path / "absent")
    for name in diagnosis._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if hidden:
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "9")
    (note,) = diagnosis.diagnose()["notes"]
    assert reason in note["reason"]
    assert note["fix"]


def test_doctor_survives_a_broken_driver(machine, monkeypatch, capsys):
    monkeypatch.setattr(machine, "devices", lambda: 1 / 0)
    assert "torch cannot list the GPUs: division by zero" in doctor(capsys)[1]


@pytest.fixture
def fix_from(monkeypatch, tmp_path):
    """The arguments to `pip install` for kitchen-attn, had core come from `origin`."""

    def fix(origin, **options):
        monkeypatch.setattr(install_commands, "_origin", lambda: origin)
        words = shlex.split(install_commands.install("kitchen-attn", **options))
        return words[words.index("install") + 1 :]

    monkeypatch.setattr(install_commands, "_command", install_commands._command.__wrapped__)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.chdir(tmp_path)
    return fix


def test_fixes_for_a_checkout(fix_from, tmp_path):
    packages = tmp_path / "my checkout" / "packages"
    (packages / "kitchen-attn").mkdir(parents=True)
    (packages / "kitchen-attn" / "pyproject.toml").touch()
    origin = {"url": (packages / "kitchen-core").as_uri(), "dir_info": {}}
    assert fix_from(origin)[-1] == str(packages / "kitchen-attn")
    assert fix_from(origin, targets=["gfx1100", "gfx1201"])[-2:] == [
        "cmake.define.KITCHEN_ARCHS=gfx1100,gfx1201",
        str(packages / "kitchen-attn"),
    ]


def test_fixes_for_a_git_url(fix_from):
    origin = {"url": "file:///kitchen", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert fix_from(origin)[-1] == "kitchen-attn @ git+file:///kitchen@abc#subdirectory=packages/kitchen-attn"


def test_fixes_for_release_wheels_never_ask_an_index(fix_from, tmp_path):
    version = diagnosis.system()["kitchen"]
    assert fix_from({})[-4:] == [
        "--no-index",
        "--find-links",
        "FOLDER_OF_KITCHEN_WHEELS",
        f"kitchen-attn=={version}",
    ]
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / f"kitchen_core-{version}-py3-none-any.whl").touch()
    assert fix_from({})[-2] == str(tmp_path / "dist")
    assert fix_from({}, targets=["sm_89"])[-1] == str(tmp_path / "dist" / f"kitchen_attn-{version}.tar.gz")


def test_the_demo_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(platform.current, "devices", list)
    assert _cli.main(["demo"]) == 0
    text = capsys.readouterr().out
    assert "There is no GPU" in text
    assert re.search(r"sol_attn +eager", text)
    assert 0.005 < float(re.search(r"Relative error.*: (\S+)", text)[1]) < 0.05


def test_the_demo_on_kernels(kernel_backend, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_median_ms", lambda *_: 1.0)
    with kernel_backend.running():
        assert _cli.main(["demo", "--tokens", "64" if kernel_backend.is_simulated else "4096"]) == 0
    assert float(re.search(r"Relative error.*: (\S+)", capsys.readouterr().out)[1]) < 0.06


@pytest.mark.parametrize(("gibibytes", "least", "most"), [(2, 0, 0), (7, 8192, 20480), (80, 32768, 32768)])
def test_the_demo_fits_the_memory(gibibytes, least, most):
    device = platform.Device("hip", 0, "Fake", "gfx1201", 64, gibibytes * 2**30)
    assert least <= demo.tokens_that_fit(device, device.memory_bytes) <= most


@pytest.mark.parametrize("arguments", [[], ["cook"], ["demo", "--tokens", "0"], ["demo", "--device", "99"]])
def test_bad_command_lines_are_refused(arguments):
    with pytest.raises(SystemExit) as caught:
        _cli.main(arguments)
    assert caught.value.code
