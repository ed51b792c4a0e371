"""The one virtual environment that all sessions share, so that torch and the kernels are installed once.

It needs the standard library alone, and changes nothing outside .nox/.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DISTRIBUTIONS = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
# Those with code: kitchen-all only names the others.
PACKAGES = [name for name in DISTRIBUTIONS if (ROOT / "packages" / name / "src").exists()]
KERNEL_PACKAGES = [name for name in PACKAGES if (ROOT / "packages" / name / "CMakeLists.txt").exists()]
_STATE = ROOT / ".nox"
CPU_TORCH = "torch==2.13.0"
_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.programs = folder / ("Scripts" if sys.platform == "win32" else "bin")
        self.python = str(self.programs / ("python.exe" if sys.platform == "win32" else "python"))
        self._groups: set[str] = set()
        self._built: dict[str, tuple[str, ...]] = {}

    def variables(self, targets: Sequence[str] = ()) -> dict[str, str]:
        """What to add to os.environ. With no `targets`, the build chooses its own."""
        defaults = {
            "KITCHEN_BUILD_CACHE": str(_STATE / "code-objects"),
            "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
        }
        variables = {name: os.environ.get(name, default) for name, default in defaults.items()}
        variables["PATH"] = f"{self.programs}{os.pathsep}{os.environ.get('PATH', '')}"
        return variables | ({"KITCHEN_ARCHS": ",".join(targets)} if targets else {})

    def evaluate(self, code: str) -> str:
        """What `code` prints here. Empty if it fails."""
        return subprocess.run([self.python, "-c", code], capture_output=True, text=True).stdout.strip()

    def pip_install(self, *args: str | Path, targets: Sequence[str] = ()) -> None:
        if not self._try_pip_install(*args, targets=targets):
            raise SystemExit(f"pip could not install {' '.join(map(str, args))}")

    def install_torch(self) -> None:
        """The CPU build, unless there is a torch. On Linux a plain `torch` is a CUDA build of gigabytes."""
        if not self._torch_version():
            print("No torch is installed, so the CPU build goes into", self.folder, flush=True)
            # First from wherever pip is set up to look, as a mirror or a local folder may have it.
            if not self._try_pip_install(f"{CPU_TORCH}+cpu", show_errors=False):
                self.pip_install(CPU_TORCH, "--index-url", _CPU_INDEX)

    def install_groups(self, *groups: str) -> None:
        """Dependency groups of pyproject.toml. None of them may replace torch, or bring one in."""
        wanted = [group for group in groups if group not in self._groups]
        if wanted:
            constraints = self.folder / "constraints.txt"
            constraints.write_text(f"torch=={self._torch_version() or 0}\n")
            self.pip_install("--constraint", constraints.relative_to(ROOT), *(f"--group={g}" for g in wanted))
            self._groups.update(wanted)

    def install_packages(self, packages: Sequence[str], targets: Sequence[str] = ()) -> None:
        """Editable, and rebuilt where their sources or `targets` have changed."""
        self.install_groups("build")
        for package in packages:
            if self._built.get(package) != tuple(targets):
                print(f"Building {package}", flush=True)
                folder = self.build_folder(package)
                self.pip_install(
                    "--no-build-isolation", "--no-deps", f"--config-settings=build-dir={folder}",
                    "--editable", ROOT / "packages" / package, targets=targets,
                )  # fmt: skip
                self._built[package] = tuple(targets)

    def build_folder(self, package: str) -> Path:
        return self.folder / "build" / package

    def _torch_version(self) -> str:
        return self.evaluate("from importlib import metadata; print(metadata.version('torch'))")

    def _try_pip_install(
        self, *args: str | Path, targets: Sequence[str] = (), show_errors: bool = True
    ) -> bool:
        command = [self.python, "-m", "pip", "install", "--disable-pip-version-check", *args]
        variables = os.environ | self.variables(targets)
        done = subprocess.run(
            command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode and show_errors:
            print(done.stdout, file=sys.stderr)
        return done.returncode == 0


@cache
def shared() -> Environment:
    """Made at first use. It borrows the torch of the Python that runs this, if that has one."""
    if Path(sys.prefix).resolve().parent == _STATE:
        return Environment(Path(sys.prefix).resolve())
    torch = importlib.util.find_spec("torch")
    borrowed = str(Path(torch.origin).parent.parent) if torch and torch.origin else ""
    identity = hashlib.sha256(f"{sys.base_prefix} {sys.version} {borrowed}".encode()).hexdigest()[:8]
    env = Environment(_STATE / f"env-{identity}")
    finished = env.folder / "finished"
    if not finished.exists():
        print("Making", env.folder, flush=True)
        venv.create(env.folder, clear=True, with_pip=True, symlinks=sys.platform != "win32")
        env.pip_install("pip>=25.1")  # For --group.
        if borrowed:
            site = env.evaluate("import sysconfig; print(sysconfig.get_path('purelib'))")
            Path(site, "borrowed-torch.pth").write_text(borrowed + "\n", encoding="utf-8")
        finished.touch()
    return env
