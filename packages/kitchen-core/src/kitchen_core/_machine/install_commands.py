"""The commands that install or rebuild a wheel, from wherever kitchen-core itself came.

Kitchen's names are on no package index, so a bare `pip install NAME` would find nothing, or a stranger's.
"""

import importlib.util
import json
import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kitchen_core._machine import shell

# Stands for a folder that the installer did not record.
_RELEASE_FOLDER = "FOLDER_OF_KITCHEN_WHEELS"
_NODE_INSTALLER = "kitchen-comfyui"


@cache
def _origin() -> dict[str, Any]:
    """The installer's record (PEP 610). It has none of a wheel that was found by --find-links."""
    return json.loads(metadata.distribution("kitchen-core").read_text("direct_url.json") or "{}")


def install(*wheels: str, replace: bool = False, targets: Sequence[str] = ()) -> str:
    """A command line that installs `wheels`. With `targets` it builds them from source for those."""
    return _command(wheels, replace or bool(targets), tuple(targets))


@cache
def _command(wheels: tuple[str, ...], replace: bool, targets: tuple[str, ...]) -> str:
    # ComfyUI's node brings its own copy of every wheel, which pip knows nothing of.
    if (metadata.distribution("kitchen-core").read_text("INSTALLER") or "").strip() == _NODE_INSTALLER:
        return "unpack kitchen-comfyui.zip again, in place of the folder ComfyUI/custom_nodes/kitchen"
    has_pip = importlib.util.find_spec("pip")
    words = (
        [sys.executable, "-m", "pip", "install"]
        if has_pip
        else ["uv", "pip", "install", "-p", sys.executable]
    )
    if replace:
        words += ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    if targets:
        # Unlike an environment variable, this is written alike in every shell.
        words += ["--config-settings", f"cmake.define.KITCHEN_ARCHS={','.join(targets)}"]
    words += _sources(wheels, from_source=bool(targets))
    return shell.command(words)


def _sources(wheels: Sequence[str], from_source: bool) -> list[str]:
    origin = _origin()
    if "vcs_info" in origin:
        repository = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
        return [f"{wheel} @ {repository}#subdirectory=packages/{wheel}" for wheel in wheels]
    # A checkout's packages/, or the folder of a wheel file.
    recorded = [_local_path(origin["url"]).parent] if origin.get("url", "").startswith("file:") else []
    version = metadata.version("kitchen-core")
    release = None
    for folder in (*recorded, Path.cwd(), Path.cwd() / "dist", Path.cwd() / "packages"):
        if all((folder / wheel / "pyproject.toml").is_file() for wheel in wheels):
            return [str(folder / wheel) for wheel in wheels]
        if any(folder.glob(f"kitchen_core-{version}-*.whl")):
            release = folder
            break
    release = release or Path(_RELEASE_FOLDER)
    if from_source:
        return [str(release / f"{wheel.replace('-', '_')}-{version}.tar.gz") for wheel in wheels]
    return ["--no-index", "--find-links", str(release), *(f"{wheel}=={version}" for wheel in wheels)]


def _local_path(url: str) -> Path:
    from urllib.request import url2pathname  # Slow to import.

    return Path(url2pathname(urlsplit(url).path))
