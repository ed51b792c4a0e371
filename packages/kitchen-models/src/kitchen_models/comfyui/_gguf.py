"""The layers of the ComfyUI-GGUF node."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, GGUF_TYPES
from kitchen_models.comfyui import _adapters, _layers
from kitchen_models.comfyui._hooking import Site
from kitchen_models.comfyui._offer import declines


def is_packed(layer: Any) -> bool:
    return getattr(layer.weight, "tensor_type", None) in GGUF_TYPES and hasattr(layer, "get_weight")


def _bytes(tensor: Any) -> Tensor:
    """Its class reports the shape of the values."""
    return tensor.as_subclass(Tensor)


class Layers:
    def __init__(self, site: Site, recode: bool) -> None:
        self.site, self.recode = site, recode
        self.homes: set[str] = set()

    def linear(self, layer: Any, x: Tensor) -> tuple[Tensor | None, str | None]:
        """The result, or None to leave the call to that node; and why our GEMM does not do it."""
        self._serve_decoding(type(layer).__module__)
        weight, kind = layer.weight, int(layer.weight.tensor_type)
        shape, block = tuple(weight.shape), GGUF_TYPES[kind]
        if reason := _layers.obstacle("gguf_linear", x):
            return None, reason
        if len(shape) != 2 or shape[1] % block.elements or x.ndim < 2:
            return None, "GGUF blocks straddle its rows"
        patches = [patch for own, _key in getattr(weight, "patches", ()) for patch in own]
        term = _adapters.low_rank(patches, shape, x, x.dtype)
        if patches and term is None:
            return None, "a GGUF layer has a patch that is no plain LoRA"
        bias = layer.bias
        if bias is not None:
            bias = _bytes(layer.get_weight(bias.to(x.device), x.dtype)).to(x.dtype)
        blocks = _bytes(weight).to(x.device).view(shape[0], -1)
        reason = declines(ck.gguf_linear, (x, blocks, kind, bias), {"recode": self.recode})
        out = ck.gguf_linear(x, blocks, kind, bias, recode=self.recode)
        return out if term is None else _adapters.added(out, x, term), reason

    def _serve_decoding(self, home: str) -> None:
        """For the layers that need a float weight. The node's folder may have any name."""
        module = sys.modules.get(home)
        if home in self.homes or not hasattr(module, "dequantize_tensor"):
            return
        self.homes.add(home)
        stock: Callable[..., Tensor] = vars(module)["dequantize_tensor"]

        @functools.wraps(stock)
        def dequantize(tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Tensor:
            kind: Any = getattr(tensor, "tensor_type", None)
            fits = kind in GGUF_TYPES and dtype in FLOATS and not torch.compiler.is_compiling()
            if not fits or not _layers.has_kernel("dequantize_gguf", tensor.device):
                return stock(tensor, dtype, *args, **kwargs)
            shape, elements = tuple(tensor.shape), GGUF_TYPES[kind].elements
            width = shape[-1] if shape[-1] % elements == 0 else elements
            blocks = _bytes(tensor).reshape(math.prod(shape) // width, -1)
            return ck.dequantize_gguf(blocks, int(kind), dtype).view(shape)

        self.site.replace(module, "dequantize_tensor", dequantize)
