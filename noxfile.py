"""Kitchen's tasks. `python dev.py SESSION` runs one without installing nox first.

Arguments after `--` go to the program that a session runs.
"""

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import nox
from nox.command import CommandFailed

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parent / "shared" / "cmake"))
from targets import GENERIC, RDNA, choose_targets
from tools import budgets, comfyui_archive, environment, release, toolchains, version, wine
from tools.environment import KERNEL_PACKAGES, PACKAGES, ROOT

# The sessions share one environment of their own making.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

AMD_TARGETS = [*RDNA, *GENERIC]
# One of each family: the whole table of cases runs on these.
SIMULATED = ["gfx1030", "gfx1100", "gfx1201"]
UNDER_WINE = ["gfx1100", "gfx1201"]
# Those of ComfyUI's portable build for AMD, and of its instructions for the newest ROCm.
WINE_PYTHONS = ("3.12", "3.13")
# The test group has the newest.
PINNED_PEERS = ("0.2.30", "0.2.41")
DIST = ROOT / "dist"


def _run(session: nox.Session, *args: str | Path, targets: Sequence[str] = ()) -> None:
    env = environment.shared()
    session.run(env.python, *args, env=env.variables(targets), external=True)


def _has_gpu() -> bool:
    return environment.shared().evaluate("import torch; print(torch.cuda.is_available())") == "True"


def _install_for_tests(targets: Sequence[str]) -> None:
    env = environment.shared()
    env.install_torch()
    env.install_groups("test")
    env.install_packages(PACKAGES, targets)


def _test_targets(*simulated: str) -> list[str]:
    environment.shared().install_torch()
    everything = AMD_TARGETS if os.environ.get("KITCHEN_TEST_ALL") else []
    return list(dict.fromkeys([*everything, *simulated, *(choose_targets() if _has_gpu() else [])]))


def _pytest(session: nox.Session, *args: str) -> None:
    # Tests on a real GPU may each want most of its memory.
    workers = [] if _has_gpu() else [f"--numprocesses={min(os.cpu_count() or 1, 8)}", "--dist=worksteal"]
    _run(session, "-m", "pytest", "-q", *workers, *args, *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Run `kitchen demo`, on kernels built for this machine's GPU if torch sees one."""
    env = environment.shared()
    env.install_torch()
    env.install_groups("demo")
    env.install_packages(["kitchen-core", *(KERNEL_PACKAGES if _has_gpu() else [])])
    _run(session, "-m", "kitchen_core", "demo", *session.posargs)
    print("\nFor pictures from trained models, run `python dev.py images`. It downloads 480 MB.")


@nox.session
def images(session: nox.Session) -> None:
    """Run examples/images.py: a trained VAE and DDPM, stock and optimized, side by side."""
    env = environment.shared()
    env.install_torch()
    env.install_groups("images")
    env.install_packages(["kitchen-core", "kitchen-models", *(KERNEL_PACKAGES if _has_gpu() else [])])
    _run(session, "examples/images.py", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run all tests: on the GPU if there is one, and else in the simulator."""
    _install_for_tests(_test_targets(*SIMULATED))
    _pytest(session)


@nox.session
@nox.parametrize("name", [nox.param(name, id=name.removeprefix("kitchen-")) for name in PACKAGES])
def package(session: nox.Session, name: str) -> None:
    """Run one package's tests, and its part of the table of cases."""
    _install_for_tests(_test_targets(*SIMULATED))
    _pytest(session, f"--package={name.removeprefix('kitchen-')}")


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in AMD_TARGETS])
def target(session: nox.Session, name: str) -> None:
    """Run every kernel test on one simulated target."""
    _install_for_tests([name])
    _pytest(session, f"--backends={name}", "-k", name)


@nox.session
def archs(session: nox.Session) -> None:
    """Compile the 17 RDNA targets and the 3 generic ones. Fails on scratch or a broken budget."""
    env = environment.shared()
    env.install_packages(["kitchen-core", *KERNEL_PACKAGES], AMD_TARGETS)
    breaches = budgets.check([env.build_folder(name) / "code" for name in KERNEL_PACKAGES])
    if breaches:
        session.error("\n" + "\n".join(breaches))


@nox.session
def counts(session: nox.Session) -> None:
    """Print each kernel's executed instructions, registers, LDS and occupancy, from the simulator."""
    _install_for_tests(_test_targets(*SIMULATED))
    _run(session, "tests/simulator/counts.py", *session.posargs)


def _release_targets() -> list[str]:
    """All 17, unless a trial names fewer."""
    return choose_targets() if os.environ.get("KITCHEN_ARCHS") else RDNA


@nox.session
def wheels(session: nox.Session) -> None:
    """Build the release into dist/, for Linux and Windows. Arguments name fewer Pythons: `-- 3.12`."""
    if unknown := [name for name in session.posargs if name not in release.PYTHONS]:
        session.error(f"{', '.join(unknown)}: the Pythons are {', '.join(release.PYTHONS)}")
    release.build(DIST, _release_targets(), session.posargs or release.PYTHONS)
    for path in sorted(DIST.iterdir()):
        print(f"{path.stat().st_size / 1e6:6.2f} MB  {path.name}")


@nox.session
def install(session: nox.Session) -> None:
    """Check the release in dist/: install it into empty environments, and use it there."""
    if not (DIST / comfyui_archive.NAME).exists():
        release.build(DIST, _release_targets(), release.PYTHONS)
    _install_for_tests(_release_targets())
    os.environ["KITCHEN_TEST_DIST"] = str(DIST)
    _pytest(session, "tests/release")


@cache
def _windows_release(pythons: tuple[str, ...]) -> Path:
    if given := os.environ.get("KITCHEN_TEST_DIST"):
        return Path(given)
    dist = ROOT / ".nox" / "wine-dist"
    release.build(dist, UNDER_WINE, pythons, [release.WINDOWS])
    return dist


@nox.session(name="wine")
@nox.parametrize("python_version", [nox.param(name, id=name) for name in WINE_PYTHONS])
def wine_checks(_session: nox.Session, python_version: str) -> None:
    """Install the Windows wheels under Wine, run `kitchen selftest` in the simulator, and convert a file."""
    with wine.installed(python_version, _windows_release(WINE_PYTHONS)) as python:
        python.run("tests/simulator/run.py", ",".join(UNDER_WINE), "-m", "kitchen_core", "selftest")
        python.run("-m", "pytest", "-q", "-rs", "--backends=gfx1201", "tests/release/test_any_system.py")


@nox.session
def wine_tests(session: nox.Session) -> None:
    """Run the tests that need no GPU under Wine, on the Windows wheels."""
    with wine.installed(WINE_PYTHONS[0], _windows_release(WINE_PYTHONS[:1])) as python:
        python.run("-m", "pytest", "-q", "-rfEs", "--backends=eager", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the reading of checkpoints, for an hour unless `-- --seconds N` says otherwise."""
    _install_for_tests(_test_targets(*SIMULATED))
    environment.shared().install_groups("fuzz")
    _run(session, "tests/fuzz/run.py", ROOT / ".nox" / "fuzz", *session.posargs)


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the fused blocks' tests on the oldest diffusers that Kitchen claims."""
    _install_for_tests(_test_targets(*SIMULATED))
    folder = ROOT / ".nox" / "oldest"
    environment.shared().pip_install("--no-deps", "--upgrade", "--target", folder, "--group=oldest")
    _run(
        session,
        "-m",
        "pytest",
        "-q",
        "--backends=eager",
        f"--override-ini=pythonpath=tests {folder}",
        "tests/models/test_releases.py",
    )


@nox.session
def peers(session: nox.Session) -> None:
    """Run the ComfyUI node's tests on older releases of comfy-kitchen that ComfyUI pins."""
    _install_for_tests(_test_targets(*SIMULATED))
    for pinned in PINNED_PEERS:
        folder = ROOT / ".nox" / f"comfy-kitchen-{pinned}"
        # Its wheel without kernels, which could not run here anyway.
        pure = ("--no-deps", "--upgrade", "--platform=any", "--only-binary=:all:", "--target", folder)
        environment.shared().pip_install(*pure, f"comfy-kitchen=={pinned}")
        path = f"--override-ini=pythonpath=tests {folder}"
        _run(session, "-m", "pytest", "-q", "--backends=gfx1201", path, "tests/models/test_comfyui.py")


@nox.session
def workflows(session: nox.Session) -> None:
    """Check the release workflow with actionlint."""
    session.run(
        toolchains.conda_prefix("actionlint", "--no-deps", "actionlint") / "bin/actionlint", external=True
    )


@nox.session
def stamp(_session: nox.Session) -> None:
    """Copy the VERSION file into every wheel."""
    version.stamp()


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy, clang-format and the import rules, and compare the API with the last release."""
    env = environment.shared()
    env.install_torch()
    env.install_groups("lint", "test")
    native = [
        str(path.relative_to(ROOT))
        for folder in ("packages", "shared", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".hip", ".cpp")
    ]
    # As modules: a tool that came with the borrowed torch has no script in this environment.
    commands = {
        "ruff check": ["-m", "ruff", "check"],
        "ruff format": ["-m", "ruff", "format", "--check"],
        "mypy": ["-m", "mypy"],
        "import rules": [
            "-c",
            "from importlinter.cli import lint_imports_command as run; run()",
            "--no-cache",
        ],
        "released API": ["-m", "tools.released"],
        "clang-format": [
            "-c",
            "import clang_format; clang_format.clang_format()",
            "--dry-run",
            "--Werror",
            *native,
        ],
    }
    sources = os.pathsep.join(str(ROOT / "packages" / name / "src") for name in PACKAGES)
    failed = []
    for name, args in commands.items():
        session.log(name)
        try:
            session.run(env.python, *args, env={"PYTHONPATH": sources}, external=True, log=False)
        except CommandFailed:
            failed.append(name)
    if failed:
        session.error(f"{', '.join(failed)} failed")
