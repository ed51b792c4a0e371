"""The Pythons that release wheels are built against, and that Wine runs. They are conda-forge's."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tools import environment
from tools.environment import ROOT

FOLDER = Path(os.environ.get("KITCHEN_TOOLCHAINS") or ROOT / ".nox" / "toolchains").resolve()
# zig keeps its C++ library here, which takes it minutes to build for each system.
ZIG_VARIABLES = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(FOLDER / "zig"))


@cache
def zig() -> str:
    env = environment.shared()
    env.install_groups("build")
    return env.evaluate("import ziglang; print(ziglang.__path__[0] + '/zig')")


def conda_prefix(name: str, *arguments: str) -> Path:
    """The folder `name`, into which micromamba has installed what `arguments` say."""
    prefix = FOLDER / name
    finished = prefix / "finished"
    if not finished.exists():
        if not shutil.which("micromamba"):
            raise SystemExit(f"{name} comes from conda-forge, which needs micromamba on PATH")
        shutil.rmtree(prefix, ignore_errors=True)
        # Copies, since a linked file would carry a change made here into micromamba's own cache.
        create = "micromamba create --quiet --yes --always-copy --override-channels --channel conda-forge"
        subprocess.run([*create.split(), "--prefix", prefix, *arguments], check=True)
        finished.touch()
    return prefix


def python_to_build_against(version: str, conda_platform: str) -> Path:
    """It has its headers and its import library, and not what it would need to run."""
    name = f"headers-{version}-{conda_platform}"
    return conda_prefix(name, "--no-deps", "--platform", conda_platform, f"python={version}")
