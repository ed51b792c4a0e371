"""Finds Kitchen's other wheels through their entry points. One that does not fit is reported and skipped."""

import warnings
from importlib import metadata
from typing import Any

from kitchen_core._machine import install_commands
from kitchen_core._machine.plugin import Kernel, Plugin, UnavailableError

PLUGINS, COMMANDS, BENCHMARKS = "kitchen.plugins", "kitchen.commands", "kitchen.benchmarks"
VERSION = metadata.version("kitchen-core")

plugins: dict[str, Plugin] = {}  # by wheel
skipped: dict[str, str] = {}  # the reason, by wheel
kernels: dict[str, tuple[Plugin, Kernel]] = {}  # by op


def discover(interface: int) -> None:
    entries = metadata.entry_points()
    for entry in entries.select(group=PLUGINS):
        try:
            _admit(_wheel_of(entry), load(entry), interface)
        except Exception as error:  # Importing a damaged wheel can raise anything.
            _skip(entry, error)
    # These are not imported yet, and one from another release would fail on some name that core has moved.
    for entry in entries.select(group=COMMANDS):
        try:
            _check_version(entry)
        except ImportError as error:
            _skip(entry, error)


def load(entry: metadata.EntryPoint) -> Any:
    _check_version(entry)
    return entry.load()


def load_all(group: str) -> list[Any]:
    return [load(entry) for entry in metadata.entry_points(group=group) if _wheel_of(entry) not in skipped]


def plugin_of(wheel: str) -> Plugin:
    """Raises UnavailableError, with the command that supplies it."""
    if wheel in skipped:
        raise UnavailableError(f"{wheel} was skipped: {skipped[wheel]}", mend(wheel))
    if wheel not in plugins:
        raise UnavailableError(f"{wheel} is not installed", install_commands.install(wheel))
    return plugins[wheel]


def mend(wheel: str) -> str:
    """The command that makes `wheel` and core match."""
    return install_commands.install("kitchen-core", wheel, replace=True)


def check_interface(theirs: int, ours: int) -> None:
    """Between releases the version stays the same, while a workspace or a schema may not."""
    if theirs != ours:
        raise ImportError(f"it is written for interface {theirs}, and kitchen-core has interface {ours}")


def _check_version(entry: metadata.EntryPoint) -> None:
    if entry.dist and entry.dist.version != VERSION:
        raise ImportError(f"it is version {entry.dist.version}, and kitchen-core is {VERSION}")


def _wheel_of(entry: metadata.EntryPoint) -> str:
    return entry.dist.name.replace("_", "-") if entry.dist else entry.name


def _admit(wheel: str, plugin: object, interface: int) -> None:
    if not isinstance(plugin, Plugin):
        raise TypeError(f"its entry point is a {type(plugin).__name__}, not a Plugin")
    check_interface(plugin.interface, interface)
    for kernel in plugin.kernels:
        if kernel.op in kernels:
            raise ImportError(f"it claims {kernel.op}, which {kernels[kernel.op][0].wheel} has already")
    plugins[wheel] = plugin
    kernels.update({kernel.op: (plugin, kernel) for kernel in plugin.kernels})


def _skip(entry: metadata.EntryPoint, error: Exception) -> None:
    wheel = _wheel_of(entry)
    skipped[wheel] = f"{type(error).__name__}: {error}"
    warnings.warn(f"Kitchen skips {wheel}: {skipped[wheel]}. To mend it, run: {mend(wheel)}", stacklevel=3)
