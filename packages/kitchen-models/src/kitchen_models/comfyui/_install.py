"""Turns Kitchen on and off inside a running ComfyUI."""

import importlib
import logging
import os
from contextlib import ExitStack
from fnmatch import fnmatchcase

import kitchen_core as ck
from kitchen_core._sdk import platform, public_functions
from kitchen_models.comfyui import _backend, _gates
from kitchen_models.comfyui._offer import missing_kernel

_LOG = logging.getLogger("kitchen")
# Each gate, and the functions that must have kernels before it opens.
_GATES = {
    "H3 VAE": (_gates.open_vae, {"fp16_conv3d", "group_norm_silu_pad3d"}),
    "INT8 attention": (_gates.open_int8_attention, {"int8_attention"}),
}

_undo = ExitStack()


def is_turned_off() -> bool:
    return os.environ.get("KITCHEN_COMFYUI", "").strip().lower() in ("0", "off", "false", "no")


def install() -> str:
    """Serve comfy-kitchen's calls with Kitchen's kernels. Logs one line on what is active, and returns it.

    It does not raise: where anything stands in the way, ComfyUI is left as it was and the line says why.
    """
    uninstall()
    try:
        line = f"Kitchen {ck.__version__}: {_install()}"
    except Exception as error:  # Both ComfyUI and comfy-kitchen change from week to week.
        uninstall()
        line = f"Kitchen {ck.__version__}: off, as it could not attach ({type(error).__name__}: {error})"
        _LOG.warning(line)
    else:
        _LOG.info(line)
    return line


def uninstall() -> None:
    """Undo `install`."""
    _undo.close()


def _install() -> str:
    if is_turned_off():
        return "off (KITCHEN_COMFYUI)"
    gpus = platform.current.devices()
    if not gpus:
        return "off, as torch sees no GPU"
    functions = [name for name, function in public_functions.items() if function.op]
    skipped, unknown = _skipped(functions)
    wanted = [name for name in functions if name not in skipped]
    by_gpu = {gpu: {name for name in wanted if not missing_kernel(name, gpu)} for gpu in gpus}
    served = set().union(*by_gpu.values())
    if not served:
        reason = missing_kernel(wanted[0], gpus[0]) if wanted else "KITCHEN_COMFYUI_SKIP names every op"
        return f"off, as it has no kernel to offer: {reason}"

    for module in ("constraints", "tensor.fp8"):
        importlib.import_module(f"comfy_kitchen.{module}")
    peer = importlib.import_module("comfy_kitchen")
    _backend.register(_undo, peer, served)
    _backend.intercept(_undo, peer, served)
    opened = [name for name, (opens, needs) in _GATES.items() if needs <= served and opens(_undo, peer)]

    parts = [
        f"{len(names)} of {len(functions)} ops on {gpu.name} ({gpu.target})"
        for gpu, names in by_gpu.items()
        if names
    ]
    if opened:
        parts.append(f"opened in ComfyUI: {', '.join(opened)}")
    if unknown:
        parts.append(f"KITCHEN_COMFYUI_SKIP matches no op with {', '.join(unknown)}")
    return "; ".join([*parts, "comfy-kitchen serves the rest"])


def _skipped(functions: list[str]) -> tuple[set[str], list[str]]:
    """The functions that the user leaves to comfy-kitchen, and the patterns that match none."""
    patterns = os.environ.get("KITCHEN_COMFYUI_SKIP", "").replace(",", " ").split()
    matched = {pattern: [name for name in functions if fnmatchcase(name, pattern)] for pattern in patterns}
    return set().union(*matched.values()), [pattern for pattern, names in matched.items() if not names]
