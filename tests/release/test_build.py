"""The choice of targets, the cache and archives of code objects, and the check of registers and scratch."""

import importlib
import json
import lzma
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from families import RDNA
from kitchen_core._machine import code_archive

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "shared" / "cmake"
GENERIC = ["gfx10-3-generic", "gfx11-generic", "gfx12-generic"]


@pytest.fixture
def targets(monkeypatch):
    for name in ["KITCHEN_ARCHS", "PYTORCH_ROCM_ARCH", "HSA_OVERRIDE_GFX_VERSION"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("targets")


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    """This Python's folder of programs, empty, on a machine that has no others."""
    folder = tmp_path / "Scripts"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(sysconfig, "get_path", {"scripts": str(folder)}.get)
    return folder


@pytest.mark.parametrize(
    ("variables", "present", "expected"),
    [
        ({"KITCHEN_ARCHS": "gfx1100;gfx1201, sm_90,gfx1100"}, ["gfx1030"], ["gfx1100", "gfx1201", "sm_90a"]),
        ({"KITCHEN_ARCHS": "gfx1030:xnack-", "PYTORCH_ROCM_ARCH": "gfx1100"}, [], ["gfx1030"]),
        ({"PYTORCH_ROCM_ARCH": "gfx90a;gfx1100"}, ["gfx1201"], ["gfx1100"]),
        ({"KITCHEN_ARCHS": "", "PYTORCH_ROCM_ARCH": "gfx942"}, ["gfx90c", "gfx1201"], ["gfx1201"]),
        ({"KITCHEN_ARCHS": ",".join(GENERIC)}, [], GENERIC),
        ({}, ["gfx90c"], RDNA),
        ({}, [], RDNA),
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


def test_gpus_are_found_without_torch(targets, scripts, tmp_path, monkeypatch):
    for node, version in enumerate([0, 110003, 90012]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    assert targets.present_gpus(tmp_path) == ["gfx1103", "gfx90c"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert targets.present_gpus(tmp_path) == ["gfx1103", "gfx90c", "gfx1100"]


@pytest.mark.parametrize(
    ("program", "listing"),
    [("offload-arch", "gfx1036 gfx1201"), ("hipInfo", "gcnArchName: gfx1036:xnack- gcnArchName: gfx1201")],
)
def test_amds_programs_are_found_among_this_pythons(targets, scripts, monkeypatch, program, listing):
    """Like AMD's, they fail where pip's isolation of a build hides the installed packages."""
    monkeypatch.setenv("PYTHONPATH", "isolation")
    if sys.platform == "win32":
        (scripts / f"{program}.bat").write_text(f"@if not defined PYTHONPATH echo {listing}\n")
    else:
        (scripts / program).write_text(f'#!/bin/sh\n[ -z "$PYTHONPATH" ] && echo {listing}\n')
        (scripts / program).chmod(0o755)
    assert targets.present_gpus(scripts / "no KFD") == ["gfx1036", "gfx1201"]


def test_the_generic_targets_cover_all_17(targets, tmp_path):
    targets.write_index(tmp_path / "index.json", dict.fromkeys(GENERIC, ()))
    built = json.loads((tmp_path / "index.json").read_text())["built"]
    assert len(targets.RDNA) == 17
    assert [target for entry in built.values() for target in entry["runs_on"]] == targets.RDNA


def test_a_file_is_built_for_the_families_that_multiply_what_it_needs(targets, tmp_path):
    archives = importlib.import_module("plan_build").archives
    plain, fp8, own, misspelt = (tmp_path / f"{name}.hip" for name in ("plain", "fp8", "own", "misspelt"))
    for path, text in {plain: "", fp8: "// FP8.\n// Needs: f16 e4m3\n", misspelt: "// Needs: fp16"}.items():
        path.write_text(text)
    assert list(archives(["gfx1201", "gfx1100", "gfx1200", "sm_89", "sm_90a"], [plain, fp8], [own])) == [
        (plain, "gfx11", ["gfx1100"]),
        (plain, "gfx12", ["gfx1200", "gfx1201"]),
        (plain, "nvidia", ["sm_89", "sm_90a"]),
        (fp8, "gfx12", ["gfx1200", "gfx1201"]),
        (own, "nvidia", ["sm_90a"]),
    ]
    with pytest.raises(SystemExit, match="needs fp16; the element types are i8, u8, f16"):
        list(archives(["gfx1201"], [misspelt]))
    with pytest.raises(SystemExit, match=r"2 files are named plain\.hip"):
        list(archives(["gfx1201"], [plain], [tmp_path / "hopper" / "plain.hip"]))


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
            folder / target / "pick.co",
            ROOT / "shared" / "hip_include",
        ]
        subprocess.run([sys.executable, "-B", SCRIPTS / "compile_kernel.py", *arguments], check=True)
        return folder / target

    return compile_in


def test_the_cache_serves_only_the_same_sources_and_target(compile_in):
    folders = [compile_in("a", 2), compile_in("b", 2), compile_in("c", 3), compile_in("d", 2, "gfx1101")]
    assert [(folder / "pick.s").exists() for folder in folders] == [True, False, True, True]
    first, cached, *others = ((folder / "pick.co").read_bytes() for folder in folders)
    assert cached == first
    assert first not in others
    assert "size.h" in (folders[1] / "pick.d").read_text()


def test_the_cache_serves_every_host(targets, tmp_path):
    cache_key = importlib.import_module("compile_kernel").cache_key
    unix, windows = tmp_path / "unix.hip", tmp_path / "windows.hip"
    unix.write_bytes(b"int a;\nint b;\n")
    windows.write_bytes(b"int a;\r\nint b;\r\n")
    version = "clang version {}\nTarget: {}\nThread model: {}\nInstalledDir: {}\n".format
    key = cache_key("gfx1201", [unix], version("22.1.8", "x86_64-linux-musl", "posix", "/python3.11"))
    host = ("x86_64-windows-gnu", "win32", "C:/Python313")
    assert cache_key("gfx1201", [windows], version("22.1.8", *host)) == key
    assert cache_key("gfx1201", [windows], version("22.1.9", *host)) != key


@pytest.mark.parametrize(
    ("header", "lacks"), [("platform.h", "platform header"), ("mma/policy.h", "matrix policy")]
)
def test_an_unknown_family_does_not_compile(targets, header, lacks, tmp_path, monkeypatch, capfd):
    pytest.importorskip("ziglang")
    monkeypatch.delenv("KITCHEN_BUILD_CACHE", raising=False)
    monkeypatch.setitem(targets.FAMILIES, "gfx13", targets.FAMILIES["gfx12"])
    monkeypatch.setitem(targets.ISA, "gfx1201", "gfx13")
    source = tmp_path / "new.hip"
    source.write_text(f'#include "kitchen/{header}"\n')
    with pytest.raises(SystemExit):
        importlib.import_module("compile_kernel").main(
            "gfx1201", source, tmp_path / "new.co", ROOT / "shared" / "hip_include"
        )
    assert f"This GPU family has no {lacks}" in capfd.readouterr().err


@pytest.fixture
def archive(targets, tmp_path):
    """Two targets' code, nearly alike and otherwise incompressible."""
    shared = random.Random(0).randbytes(20000)
    code = {"gfx1200": shared + b"0", "gfx1201": b"1" + shared}
    importlib.import_module("pack_code").pack(tmp_path / "pick.tar.xz", code)
    return tmp_path / "pick.tar.xz", code


def test_an_archive_holds_each_target_for_the_size_of_one(archive):
    path, code = archive
    assert {target: code_archive.read(path, target) for target in code} == code
    assert path.stat().st_size < 1.1 * len(code["gfx1200"])
    with pytest.raises(ValueError, match="it has no code for gfx1100"):
        code_archive.read(path, "gfx1100")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "cut short"),
        (lambda packed: packed[:-1], "cut short"),
        (lambda packed: packed[:9000] + bytes([packed[9000] ^ 1]) + packed[9001:], "Corrupt"),
        (lambda _: b"\x7fELF" * 100, "format"),
        (lambda _: lzma.compress(b"no tar" * 100), "header"),
        (lambda _: lzma.compress(bytes(2**21), preset=0), "too large"),
        (lambda _: bytes(2**21), "too large"),
    ],
    ids=["empty", "short", "one-bit", "not-xz", "not-tar", "unpacks-large", "large"],
)
def test_a_damaged_archive_gives_no_code(archive, damage, message, monkeypatch):
    path, _ = archive
    path.write_bytes(damage(path.read_bytes()))
    if message == "too large":
        monkeypatch.setattr(code_archive, "_MOST_BYTES", 2**20)
    with pytest.raises(ValueError, match=message):
        code_archive.read(path, "gfx1200")


def test_scratch_and_broken_loose_or_missing_budgets_are_caught(compile_in, targets, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    budgets = importlib.import_module("tools.budgets")
    small, large = compile_in("small", 2).parent, compile_in("large", 4096).parent
    for folder in (small, large):
        targets.write_index(folder / "index.json", {"gfx1100": ["pick"]})

    def check(folder, *budget):
        monkeypatch.setattr(budgets, "BUDGETS", {"pick/*": budgets.Budget(*budget)} if budget else {})
        return budgets.check([folder])

    vgprs = budgets.read(small)["gfx1100"]["pick/pick"]["vgprs"]
    assert check(small, vgprs, 0, 16) == []
    assert len(check(small, vgprs - 1, -1, 17)) == 3
    assert ["is loose" in breach for breach in check(small, 2 * vgprs, 16, 16)] == [True, True]
    assert "pick/pick has no budget; it takes Budget(vgprs=" in check(small)[0]
    assert "gfx1100: pick/pick uses scratch" in check(large)[0]
    targets.write_index(small / "index.json", {"gfx1201": []})
    assert check(small) == ["gfx1201: no kernel was compiled"]
