"""`kitchen doctor --comfyui PATH`."""

import importlib
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kitchen_models.comfyui import _install


def examine(folder: Path) -> dict[str, Any]:
    """Imports that ComfyUI into this process, and tries each hook. Raises ValueError where it cannot."""
    # The portable build has it one folder down.
    root = next(
        (place for place in (folder, folder / "ComfyUI") if (place / "comfy" / "sd.py").is_file()), None
    )
    if root is None:
        raise ValueError(f"--comfyui is {folder}; it must be ComfyUI's folder, which holds comfy/sd.py")
    sys.path.insert(0, str(root.resolve()))
    with ExitStack() as undo:
        logging.disable(logging.WARNING)
        undo.callback(logging.disable, logging.NOTSET)
        try:
            importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
            for name in ("comfy_kitchen", "comfy.sd", "execution"):
                importlib.import_module(name)
            version = importlib.import_module("comfyui_version").__version__
        except ImportError as error:
            raise ValueError(
                f"{sys.executable} cannot import that ComfyUI ({error}). Use the Python that starts it"
            ) from None
        served, kernels = _install.kernels()
        hooks = _install.attach(undo, served or _install.FUNCTIONS)
    pinned = re.search(
        rb"comfy-kitchen==([\w.]+)", b"".join(map(Path.read_bytes, root.glob("requirements.txt")))
    )
    nodes = [
        path.parent.name
        for path in root.glob("custom_nodes/*/__init__.py")
        if b"kitchen_models.comfyui" in path.read_bytes()
    ]
    return {
        "comfyui": version,
        "comfy_kitchen": {
            "installed": metadata.version("comfy-kitchen"),
            "pinned": pinned and pinned[1].decode(),
        },
        "node": next((name for name in nodes if not name.endswith(".disabled")), None),
        "on": bool(served),
        "kernels": kernels,
        "hooks": hooks,
    }


def lines(report: dict[str, Any]) -> Iterator[str]:
    peer = report["comfy_kitchen"]
    pin = "" if peer["pinned"] in (None, peer["installed"]) else f", though it pins {peer['pinned']}"
    yield f"ComfyUI {report['comfyui']}, with comfy-kitchen {peer['installed']}{pin}"
    yield (
        f"Node: custom_nodes/{report['node']}"
        if report["node"]
        else "Node: not in custom_nodes, so nothing is active"
    )
    yield f"Kernels: {report['kernels']}"
    fits = "active" if report["on"] and report["node"] else "would fit"
    for name, reason in report["hooks"].items():
        yield f"  {name}: {f'left out, as {reason}' if reason else fits}"
