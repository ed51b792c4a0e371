"""Takes over the layers that diffusers loaded from GGUF, and tells diffusers each packed layer's shape."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kitchen_core._sdk import GGUF_TYPES
from kitchen_models._after_import import after_import
from kitchen_models._formats import FORMATS, gguf
from kitchen_models._linear import QuantizedLinear, how_it_runs, set_weight, weight_of
from kitchen_models._projections import adapt_fusing
from kitchen_models._readers import Readers

_BF16 = 30


def _plain(parameter: Any) -> torch.Tensor:
    """diffusers keeps bf16 tensors as bytes too."""
    if not hasattr(parameter, "quant_type"):
        return parameter
    data = parameter.as_tensor()
    return data.view(torch.bfloat16) if parameter.quant_type == _BF16 else data


def _is_theirs(layer: Any) -> bool:
    kinds = (*GGUF_TYPES, _BF16)
    return type(layer).__name__ == "GGUFLinear" and getattr(layer.weight, "quant_type", None) in kinds


def _take_over(layer: Any, obstacle: str | None) -> str:
    kind, data, dtype = int(layer.weight.quant_type), _plain(layer.weight), layer.compute_dtype
    if layer.bias is not None:
        layer.bias = nn.Parameter(_plain(layer.bias).to(dtype), requires_grad=False)
    vars(layer).pop("device", None)
    if kind != _BF16:
        weight = gguf.weight_of(data, kind, (layer.out_features, layer.in_features))
        if not obstacle:
            set_weight(layer, weight, dtype)
            return how_it_runs(weight)
        data = weight.dequantize(dtype)
    del layer.compute_dtype
    layer.weight, layer.__class__ = nn.Parameter(data.to(dtype), requires_grad=False), nn.Linear
    return "floats, as in its file" if kind == _BF16 else f"dequantized: {obstacle}"


def _take_over_all(prefix: str, model: nn.Module) -> dict[str, str]:
    layers = {name: layer for name, layer in model.named_modules(prefix=prefix) if _is_theirs(layer)}
    if not layers:
        return {}
    readers, format = Readers(model), FORMATS[gguf.Gguf.name]
    notes = {name: _take_over(layer, readers.obstacle(layer, format)) for name, layer in layers.items()}
    # With these, diffusers would still refuse to cast the model or to save it.
    if not any(hasattr(tensor, "quant_type") for tensor in (*model.parameters(), *model.buffers())):
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
    return notes


def adopt(models: Mapping[str, nn.Module], recode: bool) -> Iterator[tuple[str, str]]:
    """The layers that changed, each with how it now runs."""
    for prefix, model in models.items():
        notes = _take_over_all(prefix, model)
        for name, layer in model.named_modules(prefix=prefix):
            if (
                isinstance(layer, QuantizedLinear)
                and FORMATS[layer.weight_format].recodes
                and layer.recode != recode
            ):
                layer.recode = recode
                notes[name] = how_it_runs(weight_of(layer))
        adapt_fusing(model)
        yield from notes.items()


def install() -> None:
    after_import("diffusers.loaders.lora_pipeline", _adapt_lora_loaders)


def _with_true_shapes(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def shape_of(model: nn.Module, base_module: Any = None, base_weight_param_name: str | None = None) -> Any:
        layer = base_module
        if layer is None and base_weight_param_name:
            with contextlib.suppress(AttributeError):
                layer = model.get_submodule(base_weight_param_name.removesuffix(".weight"))
        if isinstance(layer, QuantizedLinear):
            return torch.Size((layer.out_features, layer.in_features))
        return stock(model, base_module, base_weight_param_name)

    return shape_of


def _adapt_lora_loaders(module: Any) -> None:
    """Flux's widens a layer, or its LoRA, where their shapes differ. It would measure the packed bytes."""
    for loader in vars(module).values():
        if isinstance(loader, type) and "_calculate_module_shape" in vars(loader):
            own: Any = loader
            own._calculate_module_shape = staticmethod(_with_true_shapes(own._calculate_module_shape))
