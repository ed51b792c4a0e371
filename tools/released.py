"""Compares the checkout with the last release. Prints what would break its users, and fails if any does."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import griffe

from tools import version
from tools.environment import PACKAGES, ROOT

RELEASED = "fc8be5e"
_MODULES = [name.replace("-", "_") for name in PACKAGES]
_SOURCES = [f"packages/{name}/src" for name in PACKAGES]


def _is_only_a_move(breakage: griffe.Breakage) -> bool:
    """griffe knows a base class by the private module that defines it, and a default by its spelling."""
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE and isinstance(breakage.obj, griffe.Class):
        return {str(base) for base in breakage.old_value} <= {str(base) for base in breakage.obj.bases}
    is_default = breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT
    return is_default and _default(breakage.old_value) == _default(breakage.new_value)


def _default(parameter: Any) -> str:
    """Its value, also where that is written as the name of a constant."""
    if isinstance(parameter.default, griffe.ExprName | griffe.ExprAttribute):
        with suppress(KeyError):
            return str(parameter.function.modules_collection[parameter.default.canonical_path].value)
    return str(parameter.default)


def _is_announced(breakage: griffe.Breakage) -> bool:
    """A default may change where CHANGELOG.md gives the step that brings the old one back."""
    text = (ROOT / "CHANGELOG.md").read_text("utf-8")
    if breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return f"{breakage.old_value.name}={breakage.old_value.default}" in text
    is_field = breakage.kind is griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE
    return is_field and f"{breakage.obj.name}={breakage.old_value}" in text


def api_breakages() -> Iterator[str]:
    for module in _MODULES:
        # A kernel wheel's public names are core's, so aliases are followed into core.
        options: dict[str, Any] = {
            "resolve_aliases": True,
            "resolve_external": True,
            "allow_inspection": False,
        }
        old = griffe.load_git(module, ref=RELEASED, repo=ROOT, search_paths=_SOURCES, **options)
        new = griffe.load(module, search_paths=_SOURCES, **options)
        for breakage in griffe.find_breaking_changes(old, new):
            if not _is_only_a_move(breakage) and not _is_announced(breakage):
                yield breakage.explain()


def version_faults() -> Iterator[str]:
    command = ["git", "show", f"{RELEASED}:packages/kitchen-core/pyproject.toml"]
    if f'\nversion = "{version.VERSION}"' in subprocess.check_output(command, cwd=ROOT, text=True):
        yield f"VERSION is {version.VERSION}, which is released: raise it"
    if not re.search(rf"^## {re.escape(version.VERSION)}$", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M):
        yield f"CHANGELOG.md has no section for {version.VERSION}"
    for path in version.stale():
        yield f"{path} is not at {version.VERSION}: run `python dev.py stamp`"


if __name__ == "__main__":
    raise SystemExit("\n".join([*version_faults(), *api_breakages()]) or 0)
