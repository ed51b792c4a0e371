"""Turns Kitchen on and off inside a running ComfyUI."""

import importlib
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import NamedTuple

import kitchen_core as ck
from kitchen_core._sdk import platform, public_functions
from kitchen_models.comfyui import (
    _attention,
    _backend,
    _convolutions,
    _gates,
    _layers,
    _linears,
    _loaders,
    _settings,
    _tally,
    _vae,
)
from kitchen_models.comfyui._hooking import MisfitError, Site
from kitchen_models.comfyui._offer import missing_kernel
from kitchen_models.comfyui._vae_families import FAMILIES

_LOG = logging.getLogger("kitchen")
FUNCTIONS = [name for name, function in public_functions.items() if function.op]


class Hook(NamedTuple):
    attach: Callable[[Site], object]
    # The functions that must have kernels, and the hooks that must be in place.
    needs: tuple[str, ...] = ()


_CONV, _NORMS = ("fp16_conv3d", "fp16_conv2d"), ("group_norm_silu_pad3d", "group_norm_silu2d")
HOOKS = {
    "comfy-kitchen's registry": Hook(_backend.register),
    "comfy-kitchen's other functions": Hook(_backend.intercept),
    "FP8 GEMM": Hook(_backend.intercept_fp8, ("scaled_mm_v2",)),
    "convolutions": Hook(_convolutions.hook, _CONV),
    "UNet blocks": Hook(_convolutions.hook_unet, (*_CONV, *_NORMS)),
    "VAEs": Hook(_vae.hook),
    **{
        name: Hook(attach, ("convolutions", "VAEs", *_NORMS, "rms_norm_silu_pad3d"))
        for name, attach in FAMILIES.items()
    },
    "H3's fused encoder": Hook(_gates.open_vae, (*_CONV, *_NORMS)),
    "default attention": Hook(_attention.hook, ("attention",)),
    "ComfyUI's INT8 attention": Hook(_gates.open_int8_attention, ("int8_attention",)),
    "quantizing loaders": Hook(_loaders.hook),
    "LoRA on offloaded layers": Hook(_linears.hook_quantized),
    "LoRA after an activation": Hook(_linears.hook_input_act, ("LoRA on offloaded layers",)),
    "ComfyUI-GGUF": Hook(_linears.hook_floats),
    "the line after a prompt": Hook(_tally.hook),
}

_undo = ExitStack()


def install() -> str:
    """Put ComfyUI on Kitchen's kernels. Logs one line on what is active, and returns it.

    It does not raise. A hook that does not fit is left out alone, and the line says why.
    """
    uninstall()
    try:
        line = f"Kitchen {ck.__version__}: {_install()}"
    except Exception as error:  # comfy-kitchen may be missing, or broken.
        uninstall()
        line = f"Kitchen {ck.__version__}: off, as it could not attach ({type(error).__name__}: {error})"
        _LOG.warning(line)
    else:
        _LOG.info(line)
    return line


def uninstall() -> None:
    """Undo `install`."""
    _undo.close()


def attach(undo: ExitStack, served: Collection[str]) -> dict[str, str | None]:
    """For each hook, why it is left out, or None."""
    peer, reasons = importlib.import_module("comfy_kitchen"), dict[str, str | None]()
    _layers.attach(Site(undo, peer, served))
    for name, hook in HOOKS.items():
        lacking = [need for need in hook.needs if need not in served and reasons.get(need, "no kernel")]
        try:
            if lacking:
                raise MisfitError(f"it needs {lacking[0]}")
            with ExitStack() as trial:
                # What a hook changes later goes onto the same stack.
                hook.attach(Site(own := trial.enter_context(ExitStack()), peer, served))
                trial.pop_all()
        except Exception as error:  # Both ComfyUI and comfy-kitchen change from week to week.
            reasons[name] = (
                str(error) if isinstance(error, MisfitError) else f"{type(error).__name__}: {error}"
            )
        else:
            undo.enter_context(own)
            reasons[name] = None
    _tally.work.clear()
    return reasons


def kernels() -> tuple[set[str], str]:
    """The functions to serve, and a few words on them: if there are none, why."""
    if _settings.is_turned_off():
        return set(), "off (KITCHEN_COMFYUI)"
    gpus = platform.current.devices()
    if not gpus:
        return set(), "off, as torch sees no GPU"
    matched = {
        pattern: [name for name in FUNCTIONS if fnmatchcase(name, pattern)] for pattern in _settings.skipped()
    }
    wanted = [name for name in FUNCTIONS if not any(name in names for names in matched.values())]
    by_gpu = {gpu: {name for name in wanted if not missing_kernel(name, gpu)} for gpu in gpus}
    if not any(by_gpu.values()):
        reason = missing_kernel(wanted[0], gpus[0]) if wanted else "KITCHEN_COMFYUI_SKIP names every op"
        return set(), f"off, as it has no kernel to offer: {reason}"
    parts = [
        f"{len(names)} of {len(FUNCTIONS)} ops on {gpu.name} ({gpu.target})"
        for gpu, names in by_gpu.items()
        if names
    ]
    if unknown := [pattern for pattern, names in matched.items() if not names]:
        parts.append(f"KITCHEN_COMFYUI_SKIP matches no op with {', '.join(unknown)}")
    return set().union(*by_gpu.values()), "; ".join(parts)


def _install() -> str:
    served, words = kernels()
    if not served:
        return words
    left_out = [f"{name} ({reason})" for name, reason in attach(_undo, served).items() if reason]
    line = f"{words}; {len(HOOKS) - len(left_out)} of {len(HOOKS)} hooks"
    return f"{line}. Left out: {'; '.join(left_out)}" if left_out else line
