"""Importing core: no driver call, no native code, and no harm from a broken wheel or an old torch."""

import os
import subprocess
import sys
import textwrap
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from kitchen_core import _cli
from kitchen_core._machine import discovery, platform
from kitchen_core._sdk import INTERFACE, require

MANIFEST = """
from kitchen_core._sdk import Kernel, Plugin
ENTRY = Plugin(package="kitchen_odd", interface={}, kernels=[Kernel(op="{}", family="odd", run=print)])
"""


def python(code, *path):
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")])
    }
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("first", ["kitchen_core", "kitchen_attn"])
def test_import_touches_no_driver_and_loads_no_native_code(first):
    done = python(f"""
        import sys, warnings, torch
        warnings.simplefilter("error")
        touched = []
        for name in ["is_available", "device_count", "get_device_properties", "current_device", "_lazy_init"]:
            setattr(torch.cuda, name, lambda *args, name=name: touched.append(name))
        sys.addaudithook(lambda event, args: event == "ctypes.dlopen" and touched.append(args))

        import {first}
        import kitchen_core
        from kitchen_attn import sol_attn

        assert not touched, touched
        assert not [name for name in sys.modules if name.endswith("_launchers")]
        assert sol_attn is kitchen_core.sol_attn
        assert not kitchen_core._machine.discovery.skipped
        assert "rope" in kitchen_core._machine.discovery.kernels
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("__version__ = '2.6.0+rocm6.2'", "this is torch 2.6.0+rocm6.2"),
        ("raise ModuleNotFoundError(name='torch')", "none is installed"),
    ],
)
def test_an_old_or_missing_torch(tmp_path, source, ending):
    (tmp_path / "torch.py").write_text(source)
    last_line = python("import kitchen_core", tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: Kitchen needs torch 2.7 or later")
    assert ending in last_line


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(source, version=discovery.VERSION, group="kitchen.plugins"):
        info = tmp_path / f"kitchen_odd-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kitchen-odd\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[{group}]\nodd = kitchen_odd:ENTRY\n")
        (tmp_path / "kitchen_odd.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield plant
    sys.modules.pop("kitchen_odd", None)


@pytest.mark.parametrize(
    ("source", "version", "reason"),
    [
        ("raise OSError('torn')", discovery.VERSION, "OSError: torn"),
        ("def (", discovery.VERSION, "SyntaxError"),
        ("ENTRY = 3", discovery.VERSION, "not a Plugin"),
        ("raise SystemExit('it must not be imported')", "9.9", "it is version 9.9"),
        (MANIFEST.format(INTERFACE + 1, "odd"), discovery.VERSION, f"for interface {INTERFACE + 1}"),
    ],
)
def test_a_broken_or_mismatched_wheel_is_reported_and_skipped(
    no_wheels, plant, capsys, source, version, reason
):
    sound = {entry.dist.name.replace("_", "-") for entry in metadata.entry_points(group="kitchen.plugins")}
    plant(source, version)
    with pytest.warns(UserWarning, match=f"Kitchen skips kitchen-odd: .*{reason}.* install .*kitchen-odd"):
        discovery.discover(INTERFACE)
    assert set(discovery.plugins) == sound
    assert _cli.main(["doctor"]) == 0
    assert "kitchen-odd was skipped" in capsys.readouterr().out


def test_a_second_wheel_that_claims_an_op_is_reported(no_wheels, plant):
    plant(MANIFEST.format(INTERFACE, "adaln"))
    with pytest.warns(UserWarning, match="it claims adaln, which kitchen-(odd|quant) has already"):
        discovery.discover(INTERFACE)
    assert len(discovery.skipped) == 1


def test_a_wheel_without_a_manifest_must_match_too(no_wheels, plant):
    with pytest.raises(
        ImportError, match=r"kitchen-odd cannot be used: .*interface 0.* install .*kitchen-odd"
    ):
        require("kitchen-odd", interface=0)
    plant("", "9.9", "kitchen.commands")
    with pytest.warns(UserWarning, match="skips kitchen-odd"):
        discovery.discover(INTERFACE)
    with pytest.raises(ImportError, match=r"cannot be used: it is version 9\.9.* install .*kitchen-odd"):
        require("kitchen-odd", INTERFACE)


def test_another_wheel_adds_a_command(plant):
    plant(
        "def ENTRY(parsers): parsers.add_parser('odd').set_defaults(run=lambda _: 7)",
        group="kitchen.commands",
    )
    assert _cli.main(["odd"]) == 7


def test_a_broken_command_leaves_the_others(plant, capsys):
    plant("raise OSError('torn')", group="kitchen.commands")
    assert _cli.main(["doctor"]) == 0
    assert "skipping the commands of kitchen_odd:ENTRY: torn" in capsys.readouterr().err


def test_an_early_answer_of_no_gpu_is_not_kept(monkeypatch):
    card = SimpleNamespace(
        name="Radeon",
        gcnArchName="gfx1201:sramecc-:xnack-",
        multi_processor_count=32,
        total_memory=1,
        warp_size=32,
    )
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "is_available", iter([False, True]).__next__)
    machine = platform.Platform()
    assert machine.devices() == []
    assert [(device.backend, device.target) for device in machine.devices()] == [("hip", "gfx1201")]
