"""Windows' Python and torch under Wine, with a release installed and the simulator for a GPU."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools import environment, toolchains, wine_bridge
from tools.environment import CPU_TORCH, ROOT

_DEBIAN_PACKAGES = ["wine", "wine64", "wine64-tools", "libwine-dev"]
_PREFIX = toolchains.FOLDER / "wine"
_VARIABLES = {
    "WINEPREFIX": str(_PREFIX),
    "WINEDEBUG": "-all",
    # No installers and no debugger, which would wait for a click. Microsoft's C runtime, which comes with
    # Python, since Wine's lacks functions that torch calls.
    "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=d;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
    # Intel's OpenMP stops at Wine's answer about the processors.
    "KMP_AFFINITY": "disabled",
    # The encoding in which Wine stores the names of files.
    "LC_ALL": "C.UTF-8",
    # Without bytecode, each start of torch takes a minute there.
    "PYTHONDONTWRITEBYTECODE": "",
}
_MOST_SECONDS = 3600


def windows_path(path: Path) -> str:
    return "Z:" + str(path.resolve()).replace("/", "\\")


class Python:
    """A virtual environment there."""

    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.folder, self.variables = folder, variables

    def run(self, *arguments: str) -> None:
        _wine(str(self.folder / "Scripts" / "python.exe"), *arguments, **self.variables)


@contextmanager
def installed(version: str, dist: Path) -> Iterator[Python]:
    """A new environment with `kitchen-all` from `dist`, put there by Windows' own pip."""
    _install_wine()
    try:
        _make_prefix()
        base = _base_python(version)
        wine_bridge.add_runtime(base / "Lib/site-packages/torch/lib")
        folder = ROOT / ".nox" / f"wine-{version}"
        shutil.rmtree(folder, ignore_errors=True)
        venv = ["-m", "venv", "--system-site-packages", "--without-pip", windows_path(folder)]
        _wine(str(base / "python.exe"), *venv)
        variables = {"KITCHEN_TEST_LLVM": wine_bridge.llvm(), "KITCHEN_TEST_DIST": windows_path(dist)}
        python = Python(folder, variables)
        from_dist = ["--no-index", "--find-links", windows_path(dist)]
        python.run("-m", "pip", "--isolated", "install", "--quiet", *from_dist, "kitchen-all")
        yield python
    finally:
        # Whatever a crash has left of this prefix's processes.
        subprocess.run(["wineserver", "--kill"], env=os.environ | _VARIABLES)


def _install_wine() -> None:
    if not (shutil.which("wine") and shutil.which("winegcc")):
        if not shutil.which("apt-get"):
            raise SystemExit(f"Install Wine and winegcc, which on Debian are {' '.join(_DEBIAN_PACKAGES)}")
        apt = [*(["sudo"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--no-install-recommends", *_DEBIAN_PACKAGES], check=True)


def _make_prefix() -> None:
    if not (finished := _PREFIX / "finished").exists():
        _PREFIX.mkdir(parents=True, exist_ok=True)
        _wine("wineboot", "--init")
        _wine("winecfg", "-v", "win10")
        finished.touch()


def _base_python(version: str) -> Path:
    folder = toolchains.conda_prefix(f"wine-python-{version}", "--platform", "win-64", f"python={version}")
    # conda puts its pip where Linux would, and Wine cannot tell that folder from Lib.
    shutil.rmtree(folder / "lib", ignore_errors=True)
    # Wine aborts in its queries. Python then does without.
    (folder / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)
    env = environment.shared()
    env.install_groups("wine")
    wine_bridge.add_random_numbers(folder)
    # pip would ask for torch's Linux dependencies, whatever platform it is told.
    install = "-m uv pip install --quiet --python-platform x86_64-pc-windows-msvc --python-version"
    packages = ["--target", str(folder / "Lib/site-packages"), "--group", "test", CPU_TORCH, "pip"]
    subprocess.run([env.python, *install.split(), version, *packages], cwd=ROOT, check=True)
    # Wine 8 lacks this function too, and shutil does without.
    lacking = 'import _winapi; vars(_winapi).pop("CopyFile2", None)\n'
    (folder / "Lib/site-packages/wine.pth").write_text(lacking, encoding="utf-8")
    return folder


def _wine(*command: str, **variables: str) -> None:
    """Raises CalledProcessError. The output is piped, since a program there cannot write to a Linux file."""
    # The settings of the Linux tests name Linux files.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KITCHEN_")}
    with subprocess.Popen(
        ["timeout", f"--signal={signal.SIGKILL.name}", "--foreground", str(_MOST_SECONDS), "wine", *command],
        cwd=ROOT,
        env=inherited | _VARIABLES | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout
        while chunk := os.read(process.stdout.fileno(), 4096):
            sys.stdout.buffer.write(chunk.replace(b"\r\n", b"\n"))
            sys.stdout.buffer.flush()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
