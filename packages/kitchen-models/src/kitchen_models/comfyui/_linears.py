"""ComfyUI's linear layers: keeps a quantized one with a LoRA on its own GEMM, and counts them all."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kitchen_core._sdk import FLOATS, int8_product
from kitchen_models._input import Input, activated, plain
from kitchen_models._linear import with_residual
from kitchen_models.comfyui import _adapters, _gguf, _layers, _settings, _tally
from kitchen_models.comfyui._hooking import MisfitError, Site, find

_FLOAT_WEIGHTS = "float weights, which a Kitchen loader would quantize"
_INPUT_ACT = ("linear", "x", "input_act", "act_weight", "act_eps", "residual", "residual_scale")
# These never quantize in ComfyUI's own forward, where the term would have to be added to other values.
_WEIGHT_ONLY = ("TensorWiseINT8Layout", "TensorCoreConvRotW4A4Layout", "AsymW4A8Int8Layout")


def _count(layer: Any, out: Tensor, reason: str | None) -> Tensor:
    _tally.count(_tally.LINEARS, out.numel() * layer.in_features, reason)
    return out


def _why_not(layer: Any) -> str:
    if getattr(layer, "layout_type", None) is None:
        return _FLOAT_WEIGHTS
    if layer._full_precision_mm:
        return f"ComfyUI decodes {layer.quant_format} for PyTorch's product"
    if layer.weight_function or layer.bias_function:
        return "an offloaded layer has a patch that is no plain LoRA"
    return _tally.Peer.last_refusal or "ComfyUI dequantizes them"


def _counted(layer: Any, call: Callable[[], Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return call()
    before, _tally.Peer.last_refusal = _tally.Peer.products, None
    out = call()
    return _count(layer, out, None if _tally.Peer.products > before else _why_not(layer))


def _is_int8(layer: Any) -> bool:
    weight = layer.weight
    is_int8 = getattr(weight, "_layout_cls", None) == _WEIGHT_ONLY[0]
    return is_int8 and not any(getattr(weight._params, order, False) for order in ("transposed", "tiled"))


def _term(layer: Any, x: Tensor) -> _adapters.LowRank | None:
    """What an offloaded layer's weight functions would add, after they had dequantized its weight."""
    functions = layer.weight_function
    if getattr(layer, "layout_type", None) not in _WEIGHT_ONLY or _layers.obstacle("int8_linear", x, FLOATS):
        return None
    is_int8 = _is_int8(layer)
    if layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False):
        return None
    if getattr(layer, "pre_quant_scale", None) is not None or (layer.bias_function and not is_int8):
        return None
    if x.ndim < 2 or any(type(function).__name__ != "LowVramPatch" for function in functions):
        return None
    patches = (patch for function in functions for patch in function.patches[function.key])
    return _adapters.low_rank(patches, tuple(layer.weight.shape), x, torch.bfloat16 if is_int8 else x.dtype)


@contextmanager
def _unpatched(layer: Any) -> Iterator[None]:
    functions, layer.weight_function = layer.weight_function, []
    try:
        yield
    finally:
        layer.weight_function = functions


def _int8(layer: Any, x: Tensor, given: Input, term: _adapters.LowRank) -> Tensor:
    with _unpatched(layer), _layers.weights(layer, x, layer.weight.dtype) as (weight, bias):
        own = weight._params
        codes = given.codes(own.convrot_groupsize if own.convrot else 1)
        return _count(
            layer, int8_product(codes, weight._qdata, own.scale, bias, x.dtype, low_rank=term), None
        )


def _quantized_forward(
    stock: Callable[..., Tensor], layer: Any, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    term = _term(layer, input) if layer.weight_function else None
    if term is None:
        return _counted(layer, lambda: stock(layer, input, *args, **kwargs))
    if _is_int8(layer):
        return _int8(layer, input, plain(input), term)
    with _unpatched(layer):
        return _adapters.added(_counted(layer, lambda: stock(layer, input, *args, **kwargs)), input, term)


def hook_quantized(site: Site) -> None:
    _layers.require_casts()
    probe = find("comfy.ops:mixed_precision_ops")().Linear(1, 1)
    for name in ("_full_precision_mm", "weight_function", "bias_function", "in_features"):
        if not hasattr(probe, name):
            raise MisfitError(f"a quantized Linear has no {name}")
    patch = find("comfy.model_patcher:LowVramPatch")("key", {"key": []})
    if getattr(patch, "patches", {}).get(getattr(patch, "key", None)) != []:
        raise MisfitError("LowVramPatch keeps its patches elsewhere")

    @site.wrapping("comfy.ops:mixed_precision_ops")
    def make(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Each call makes its classes anew.
        ops = stock(*args, **kwargs)
        forward = ops.Linear.forward
        ops.Linear.forward = functools.wraps(forward)(lambda *a, **k: _quantized_forward(forward, *a, **k))
        return ops


def hook_input_act(site: Site) -> None:
    """ComfyUI's function never calls an INT8 layer, so it misses both our `forward` and a bypass LoRA's."""
    ops, path = find("comfy.ops"), "comfy.ops:linear_input_act"
    found = tuple(inspect.signature(find(path)).parameters)
    if found not in (_INPUT_ACT[:3], _INPUT_ACT):
        raise MisfitError(f"comfy.ops.linear_input_act takes ({', '.join(found)})")
    find("comfy.ops:_eager_input_act" if found == _INPUT_ACT else "comfy.ops:INPUT_ACT_EAGER")

    @site.wrapping(path)
    def run(
        stock: Callable[..., Tensor], linear: Any, x: Tensor, input_act: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if getattr(linear, "layout_type", None) is None:
            return stock(linear, x, input_act, *args, **kwargs)
        is_overridden = _layers.is_overridden(linear)
        if (
            not (is_overridden or linear.weight_function)
            and _is_int8(linear)
            and not linear._full_precision_mm
        ):
            return _counted(linear, lambda: stock(linear, x, input_act, *args, **kwargs))
        if not (is_overridden or linear.weight_function):
            return stock(linear, x, input_act, *args, **kwargs)
        more = dict(zip(_INPUT_ACT[3:], args, strict=False)) | kwargs
        is_fused = not is_overridden and input_act in ("gelu_tanh", "swiglu") and _is_int8(linear)
        if is_fused and (term := _term(linear, x)):
            out = _int8(linear, x, activated(x, input_act), term)
        elif found == _INPUT_ACT:
            out = linear(ops._eager_input_act(x, input_act, more.get("act_weight"), more.get("act_eps", 0.0)))
        else:
            out = linear(ops.INPUT_ACT_EAGER[input_act](x))
        return with_residual(out, more.get("residual"), more.get("residual_scale"))


def hook_floats(site: Site) -> None:
    """The layers of the ComfyUI-GGUF node inherit this `forward`, whenever that node is loaded."""
    run_every_op, gguf = find("comfy.ops:run_every_op"), _gguf.Layers(site, _settings.quantizes())

    @site.wrapping("comfy.ops:disable_weight_init.Linear.forward", "self")
    def forward(stock: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return stock(layer, *args, **kwargs)
        before = _tally.Peer.products
        reason: str | None = _FLOAT_WEIGHTS
        if len(args) == 1 and not kwargs and _gguf.is_packed(layer):
            run_every_op()
            out, reason = gguf.linear(layer, args[0])
            if out is not None:
                return _count(layer, out, reason)
        out = stock(layer, *args, **kwargs)
        return _count(layer, out, None if _tally.Peer.products > before else reason)
