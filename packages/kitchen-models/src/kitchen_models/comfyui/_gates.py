"""Opens the checks inside ComfyUI that keep a GPU from kernels which Kitchen has for it."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_models.comfyui import _tally
from kitchen_models.comfyui._hooking import MisfitError, Site, find
from kitchen_models.comfyui._offer import devices_with_kernel, offer

_INT8_FLAG = "COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE"
_INT8_NAME = "comfy_kitchen_int8"


def open_vae(site: Site) -> None:
    """The MiniMax H3 VAE fuses nothing on ROCm, and its convolution only if fp16 sums are allowed.

    The two open together: MIOpen is slow on the channels-last output of the fused norm. Kitchen's convolution
    sums in fp32, so it needs no permission.
    """
    vae = find("comfy.ldm.minimax.vae")
    # Up to ComfyUI 0.33 it has no fused path, and so no gate.
    if not hasattr(vae, "_kitchen_ndhwc"):
        return
    their_gate, their_conv = vae._kitchen_ndhwc, vae._fp16_accum_conv
    parameters = [list(inspect.signature(function).parameters) for function in (their_gate, their_conv)]
    if parameters != [["x"], ["conv", "x", "weight", "bias", "residual"]]:
        raise MisfitError(f"its two gates take {parameters}")
    devices, takes = devices_with_kernel("fp16_conv3d"), offer("fp16_conv3d")

    def gate(x: Tensor) -> bool:
        ours = x.device in devices and x.dtype in (torch.float16, torch.bfloat16)
        return (ours and site.is_enabled()) or their_gate(x)

    def convolve(
        conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        args = x, weight, bias, residual, conv.stride
        if site.is_enabled() and takes(*args):
            out = ck.fp16_conv3d(*args)
            _tally.count(_tally.CONVOLUTIONS, out.numel() * weight.shape[1:].numel())
            return out
        return their_conv(conv, x, weight, bias, residual)

    site.replace(vae, "_kitchen_ndhwc", gate)
    site.replace(vae, "_fp16_accum_conv", convolve)


def open_int8_attention(site: Site) -> None:
    """ComfyUI asks once whether INT8 attention exists, before any custom node loads."""
    attention = find("comfy.ldm.modules.attention")
    for name in (_INT8_FLAG, "attention_comfy_kitchen_int8", "REGISTERED_ATTENTION_FUNCTIONS"):
        find(f"{attention.__name__}:{name}")
    find("comfy_kitchen:int8_attention")

    def set_everywhere(available: bool) -> None:
        # Other modules import the flag by value.
        for name, module in list(sys.modules.items()):
            if name.startswith(("comfy.", "comfy_extras.")) and _INT8_FLAG in getattr(module, "__dict__", ()):
                setattr(module, _INT8_FLAG, available)

    site.undo.callback(set_everywhere, getattr(attention, _INT8_FLAG))
    set_everywhere(True)
    functions = attention.REGISTERED_ATTENTION_FUNCTIONS
    if _INT8_NAME not in functions:
        functions[_INT8_NAME] = attention.attention_comfy_kitchen_int8
        site.undo.callback(functions.pop, _INT8_NAME, None)
