"""The choice of targets, the cache of code objects, and the check of registers and scratch."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "shared" / "cmake"
GENERIC = ["gfx10-3-generic", "gfx11-generic", "gfx12-generic"]


@pytest.fixture
def targets(monkeypatch):
    for name in ["KITCHEN_ARCHS", "PYTORCH_ROCM_ARCH", "HSA_OVERRIDE_GFX_VERSION"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.syspath_prepend(SCRIPTS)
    module = importlib.import_module("targets")
    monkeypatch.setattr(module, "_output_of", lambda *_: "")
    return module


@pytest.mark.parametrize(
    ("variables", "present", "expected"),
    [
        ({"KITCHEN_ARCHS": "gfx1100;gfx1201, sm_90,gfx1100"}, ["gfx1030"], ["gfx1100", "gfx1201", "sm_90a"]),
        ({"KITCHEN_ARCHS": "gfx1030:xnack-", "PYTORCH_ROCM_ARCH": "gfx1100"}, [], ["gfx1030"]),
        ({"PYTORCH_ROCM_ARCH": "gfx90a;gfx1100"}, ["gfx1201"], ["gfx1100"]),
        ({"KITCHEN_ARCHS": "", "PYTORCH_ROCM_ARCH": "gfx942"}, ["gfx90c", "gfx1201"], ["gfx1201"]),
        ({}, ["gfx90c"], GENERIC),
        ({}, [], GENERIC),
    ],
)
def test_choice_of_targets(targets, monkeypatch, variables, present, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(targets, "present_gpus", lambda: present)
    assert targets.choose_targets() == expected


def test_a_misspelt_target_is_refused(targets, monkeypatch):
    monkeypatch.setenv("KITCHEN_ARCHS", "gfx1201,gfx1210")
    with pytest.raises(SystemExit, match="KITCHEN_ARCHS names gfx1210; the targets are gfx1030"):
        targets.choose_targets()


def test_gpus_are_found_without_torch(targets, tmp_path, monkeypatch):
    for node, version in enumerate([0, 110003, 90012]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    assert targets.present_gpus(tmp_path) == ["gfx1103", "gfx90c"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert targets.present_gpus(tmp_path) == ["gfx1103", "gfx90c", "gfx1100"]


def test_the_generic_targets_cover_all_17(targets, tmp_path):
    targets.write_index(tmp_path / "index.json", GENERIC)
    built = json.loads((tmp_path / "index.json").read_text())["built"]
    assert len(targets.RDNA) == 17
    assert [target for entry in built.values() for target in entry["runs_on"]] == targets.RDNA


_KERNEL = """
#include "kitchen/platform.h"
#include "size.h"
struct Args { int* data; };
KITCHEN_KERNEL(pick, 32, 1, Args) {
  int local[kSize];
  for (int i = 0; i < kSize; ++i) local[i] = args.data[i];
  local[args.data[0] % kSize] = 0;
  args.data[0] = local[args.data[1] % kSize];
}
"""


@pytest.fixture
def compile_in(tmp_path, monkeypatch):
    """Compiles a kernel with a local array of `size`, in a new folder. Gives the folder of its code."""
    pytest.importorskip("ziglang")
    monkeypatch.setenv("KITCHEN_BUILD_CACHE", str(tmp_path / "cache"))

    def compile_in(name, size, target="gfx1100"):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "size.h").write_text(f"constexpr int kSize = {size};")
        (folder / "pick.hip").write_text(_KERNEL)
        arguments = [
            target,
            folder / "pick.hip",
            folder / target / "pick.gz",
            ROOT / "shared" / "hip_include",
        ]
        subprocess.run([sys.executable, "-B", SCRIPTS / "compile_kernel.py", *arguments], check=True)
        return folder / target

    return compile_in


def test_the_cache_serves_only_the_same_sources_and_target(compile_in):
    folders = [compile_in("a", 2), compile_in("b", 2), compile_in("c", 3), compile_in("d", 2, "gfx1101")]
    assert [(folder / "pick.s").exists() for folder in folders] == [True, False, True, True]
    first, cached, *others = ((folder / "pick.gz").read_bytes() for folder in folders)
    assert cached == first
    assert first not in others
    assert "size.h" in (folders[1] / "pick.d").read_text()


def test_scratch_and_broken_budgets_are_caught(compile_in, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    budgets = importlib.import_module("tools.budgets")
    small, large = compile_in("small", 2).parent, compile_in("large", 4096).parent
    assert budgets.check({"wheel": small}, ["gfx1100"]) == []
    assert budgets.check({"wheel": small}, ["gfx1201"]) == ["gfx1201: no kernel was compiled"]
    assert "gfx1100: pick/pick uses scratch" in budgets.check({"wheel": large}, ["gfx1100"])[0]
    monkeypatch.setattr(budgets, "BUDGETS", {"pick/*": budgets.Budget(1, -1, 17)})
    assert len(budgets.check({"wheel": small}, ["gfx1100"])) == 3
