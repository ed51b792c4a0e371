"""Builds a release on Linux: each package's sdist, and from that its wheels for every system and Python."""

import os
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tools import comfyui_archive, environment, toolchains
from tools.environment import DISTRIBUTIONS, KERNEL_PACKAGES, ROOT
from tools.version import VERSION

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


class System(NamedTuple):
    """In the last three, {dotted} is a Python's version as 3.12, and {joined} as 312."""

    name: str
    tag: str
    conda: str
    zig: str
    suffix: str
    headers: str
    library: str = ""


LINUX = System(
    name="Linux",
    tag="manylinux_2_28_x86_64",
    conda="linux-64",
    zig="x86_64-linux-gnu.2.28",
    suffix=".cpython-{joined}-x86_64-linux-gnu.so",
    headers="include/python{dotted}",
)
WINDOWS = System(
    name="Windows",
    tag="win_amd64",
    conda="win-64",
    zig="x86_64-windows-gnu",
    suffix=".cp{joined}-win_amd64.pyd",
    headers="include",
    library="libs/python{joined}.lib",
)


class _Flavour(NamedTuple):
    tag: str
    # For shared/cmake/Cross.cmake.
    variables: Mapping[str, str]


def build(
    dist: Path, targets: Sequence[str], pythons: Sequence[str], systems: Sequence[System] = (LINUX, WINDOWS)
) -> None:
    """Make `dist` anew, with ComfyUI's node too."""
    environment.shared().install_groups("build")
    flavours = [_flavour(system, python) for python in pythons for system in systems]
    shutil.rmtree(dist, ignore_errors=True)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = {name: _sdist(name, dist, Path(work)) for name in DISTRIBUTIONS}
        jobs = []
        for name, source in sources.items():
            if name in KERNEL_PACKAGES:
                # Only the first wheel compiles the kernels. The others take their code from it.
                code = _code_of(_kernel_wheel(source, dist, flavours[0], targets=targets), Path(work))
                jobs += [partial(_kernel_wheel, source, dist, other, code=code) for other in flavours[1:]]
            else:
                _run_build(source, dist, "--wheel")
        list(pool.map(lambda job: job(), jobs))
    comfyui_archive.pack(dist)


def _flavour(system: System, python: str) -> _Flavour:
    prefix = toolchains.python_to_build_against(python, system.conda)
    versions = {"dotted": python, "joined": python.replace(".", "")}
    settings = {
        "SYSTEM": system.name,
        "ZIG": toolchains.zig(),
        "TRIPLE": system.zig,
        "SUFFIX": system.suffix.format(**versions),
        "HEADERS": prefix / system.headers.format(**versions),
        "LIBRARY": system.library and prefix / system.library.format(**versions),
    }
    variables = {f"KITCHEN_CROSS_{name}": str(value) for name, value in settings.items()}
    return _Flavour("cp{joined}-cp{joined}-".format(**versions) + system.tag, variables)


def _sdist(name: str, dist: Path, work: Path) -> Path:
    """Gives its unpacked folder."""
    _run_build(ROOT / "packages" / name, dist, "--sdist")
    stem = f"{name.replace('-', '_')}-{VERSION}"
    subprocess.run(["tar", "-xf", dist / f"{stem}.tar.gz", "-C", work], check=True)
    return work / stem


def _kernel_wheel(
    source: Path, dist: Path, flavour: _Flavour, *, targets: Sequence[str] = (), code: Path | None = None
) -> Path:
    wheel = dist / f"{source.name}-{flavour.tag}.whl"
    print("Building", wheel.name, flush=True)
    settings = [
        f"wheel.tags={flavour.tag}",
        f"cmake.define.CMAKE_TOOLCHAIN_FILE={source / 'shared/cmake/Cross.cmake'}",
        f"cmake.define.KITCHEN_BUILT_CODE={code or ''}",
        "install.strip=false",
    ]
    variables = environment.shared().variables(targets) | toolchains.ZIG_VARIABLES | dict(flavour.variables)
    _run_build(source, dist, "--wheel", *(f"--config-setting={each}" for each in settings), **variables)
    return wheel


def _code_of(wheel: Path, work: Path) -> Path:
    package = wheel.name.partition("-")[0]
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(work / "first")
    return work / "first" / package / "code"


def _run_build(source: Path, dist: Path, *options: str, **variables: str) -> None:
    python = environment.shared().python
    command = [python, "-m", "build", "--no-isolation", "--skip-dependency-check", *options]
    done = subprocess.run(
        [*command, "--outdir", dist, source],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout}\n{source.name} does not build")
