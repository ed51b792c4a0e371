"""Finds the kernel wheels through their entry points. A broken one is reported and skipped."""

import warnings
from importlib import metadata
from typing import Any

from kitchen_core._machine.plugin import Kernel, Plugin

GROUP = "kitchen.plugins"
VERSION = metadata.version("kitchen-core")

plugins: dict[str, Plugin] = {}  # by wheel
skipped: dict[str, str] = {}  # the reason, by wheel
kernels: dict[str, tuple[Plugin, Kernel]] = {}  # by op


def discover() -> None:
    for entry in metadata.entry_points(group=GROUP):
        wheel = entry.dist.name.replace("_", "-") if entry.dist else entry.name
        try:
            plugin = _load_plugin(entry)
        except Exception as error:  # Importing a damaged wheel can raise anything.
            skipped[wheel] = f"{type(error).__name__}: {error}"
            warnings.warn(f"Kitchen skips {wheel}: {skipped[wheel]}. Run `kitchen doctor`.", stacklevel=2)
            continue
        plugins[wheel] = plugin
        kernels.update({kernel.op: (plugin, kernel) for kernel in plugin.kernels})


def load(entry: metadata.EntryPoint) -> Any:
    # Wheels use core's private modules, so only the very same version is safe to import.
    if entry.dist and entry.dist.version != VERSION:
        raise ImportError(f"it is version {entry.dist.version}, and kitchen-core is {VERSION}")
    return entry.load()


def _load_plugin(entry: metadata.EntryPoint) -> Plugin:
    plugin = load(entry)
    if not isinstance(plugin, Plugin):
        raise TypeError(f"its entry point {entry.value} is a {type(plugin).__name__}, not a Plugin")
    return plugin
