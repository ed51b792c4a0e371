"""The commands that doctor offers on Windows, where it cannot know which shell they are pasted into."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kitchen_core import _cli
from kitchen_core._cli import diagnosis
from kitchen_core._machine import shell


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize("name", ["HSA_OVERRIDE_GFX_VERSION", "HIP_VISIBLE_DEVICES"])
def test_doctor_clears_a_variable_in_either_shell(windows, machine_of, monkeypatch, capsys, name):
    machine_of()
    monkeypatch.setattr(torch.version, "hip", "7.2")
    for other in diagnosis._VARIABLES:
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, "11")
    assert _cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"    fix: Remove-Item Env:{name}  # PowerShell\n" in text
    assert f'    fix: set "{name}=" & rem Command Prompt\n' in text
    assert "unset" not in text


def test_a_variable_is_set_in_either_shell(windows):
    assert shell.set_variable("A", "1") == "$env:A = '1'  # PowerShell\nset \"A=1\" & rem Command Prompt"


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        ([r"C:\é\python.exe", "a=1,2", r"D:\my wheels"], [r'C:\é\python.exe "a=1,2" "D:\my wheels"']),
        (
            [r"C:\Jo's apps\python.exe", "-m"],
            [
                r"& 'C:\Jo''s apps\python.exe' -m  # PowerShell",
                r""""C:\Jo's apps\python.exe" -m & rem Command Prompt""",
            ],
        ),
        (["uv", r"D:\$old"], [r"& uv 'D:\$old'  # PowerShell", r'uv "D:\$old" & rem Command Prompt']),
    ],
)
def test_a_command_has_two_forms_only_where_one_will_not_do(windows, words, lines):
    assert shell.command(words).splitlines() == lines


@pytest.mark.skipif(sys.platform != "win32", reason="it runs Windows' Command Prompt")
def test_the_command_prompt_takes_its_lines(tmp_path):
    show = shell.command([sys.executable, "-c", "import os, sys; print(os.getenv('A'), sys.argv[1])", "b, c"])
    steps = [shell.set_variable("A", "1"), show, shell.unset_variable("A"), show]
    (tmp_path / "steps.bat").write_text("\n".join(["@echo off", *(step.splitlines()[-1] for step in steps)]))
    printed = subprocess.check_output(["cmd", "/c", tmp_path / "steps.bat"], text=True)
    assert printed.splitlines() == ["1 b, c", "None b, c"]
