"""Opens the checks inside ComfyUI that keep a GPU from kernels which Kitchen has for it.

Each function returns whether it found its gate: other versions of ComfyUI lack some of them.
"""

import importlib
import inspect
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_models.comfyui._backend import is_enabled, replace
from kitchen_models.comfyui._offer import devices_with_kernel, offer

_INT8_FLAG = "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE"
_INT8_NAME = "comfy_kitchen_int8"


def _module_with(name: str, *attributes: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    return module if all(hasattr(module, attribute) for attribute in attributes) else None


def open_vae(undo: ExitStack, peer: Any) -> bool:
    """The MiniMax H3 VAE fuses nothing on ROCm, and its convolution only if fp16 sums are allowed.

    The two open together: MIOpen is slow on the channels-last output of the fused norm. Kitchen's convolution
    sums in fp32, so it needs no permission.
    """
    vae = _module_with("comfy.ldm.minimax.vae", "_kitchen_ndhwc", "_fp16_accum_conv")
    if vae is None:
        return False
    their_gate, their_conv = vae._kitchen_ndhwc, vae._fp16_accum_conv
    parameters = [list(inspect.signature(function).parameters) for function in (their_gate, their_conv)]
    if parameters != [["x"], ["conv", "x", "weight", "bias", "residual"]]:
        return False
    devices, takes = devices_with_kernel("fp16_conv3d"), offer("fp16_conv3d")

    def gate(x: Tensor) -> bool:
        ours = x.device in devices and x.dtype in (torch.float16, torch.bfloat16)
        return (ours and is_enabled(peer)) or their_gate(x)

    def convolve(
        conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        args = x, weight, bias, residual, conv.stride
        if is_enabled(peer) and takes(*args):
            return ck.fp16_conv3d(*args)
        return their_conv(conv, x, weight, bias, residual)

    replace(undo, vae, "_kitchen_ndhwc", gate)
    replace(undo, vae, "_fp16_accum_conv", convolve)
    return True


def open_int8_attention(undo: ExitStack, peer: Any) -> bool:
    """ComfyUI asks once whether INT8 attention exists, before any custom node loads."""
    attention = _module_with(
        "comfy.ldm.modules.attention",
        _INT8_FLAG,
        "attention_comfy_kitchen_int8",
        "REGISTERED_ATTENTION_FUNCTIONS",
    )
    if attention is None or not peer.int8_attention_is_available():
        return False

    def set_everywhere(available: bool) -> None:
        # Other modules import the flag by value.
        for name, module in list(sys.modules.items()):
            if name.startswith(("comfy.", "comfy_extras.")) and _INT8_FLAG in getattr(module, "__dict__", ()):
                setattr(module, _INT8_FLAG, available)

    undo.callback(set_everywhere, getattr(attention, _INT8_FLAG))
    set_everywhere(True)
    functions = attention.REGISTERED_ATTENTION_FUNCTIONS
    if _INT8_NAME not in functions:
        functions[_INT8_NAME] = attention.attention_comfy_kitchen_int8
        undo.callback(functions.pop, _INT8_NAME, None)
    return True
