"""Copies the VERSION file into each pyproject.toml, since an sdist cannot read outside its folder."""

import re
from pathlib import Path

from tools.environment import DISTRIBUTIONS, ROOT

VERSION = (ROOT / "VERSION").read_text(encoding="utf-8").strip()


def stale() -> dict[Path, str]:
    """Each file that has another version, with the text that it should have."""
    found = {}
    for folder in (*(ROOT / "packages" / name for name in DISTRIBUTIONS), ROOT / "comfyui"):
        path = folder / "pyproject.toml"
        text = path.read_text(encoding="utf-8")
        stamped = re.sub(r'(^version = "|"kitchen-\w+==)[^"]+', rf"\g<1>{VERSION}", text, flags=re.MULTILINE)
        if stamped != text:
            found[path] = stamped
    return found


def stamp() -> None:
    for path, text in stale().items():
        path.write_text(text, encoding="utf-8")
