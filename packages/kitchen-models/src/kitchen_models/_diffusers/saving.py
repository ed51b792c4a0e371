"""Makes `save_pretrained` write folders that `from_pretrained` reads rightly, or refuses.

Left to themselves, both libraries would load the codes as if they were weights. The methods are replaced in
their classes, since a model is not told when one of its parts is quantized. Other models save as before.
"""

import functools
from typing import Any

from torch import Tensor, nn

from kitchen_models._after_import import after_import
from kitchen_models._linear import QuantizedLinear, storage_parts


def install() -> None:
    after_import("diffusers.models.modeling_utils", _adapt_diffusers)
    after_import("transformers.modeling_utils", _adapt_transformers)


def _quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedLinear)}


def _adapt_diffusers(module: Any) -> None:
    from kitchen_models._diffusers import quantizer

    quantizer.register()
    stock = module.ModelMixin.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(model, "_internal_dict", {})
        written = dict(config)
        if _quantized_layers(model):
            written["quantization_config"] = quantizer.Config()
        elif isinstance(config.get("quantization_config"), quantizer.Config):
            del written["quantization_config"]
        else:
            return stock(model, *args, **kwargs)
        model._internal_dict = type(config)(written)
        try:
            return stock(model, *args, **kwargs)
        finally:
            model._internal_dict = config

    module.ModelMixin.save_pretrained = save_pretrained


def _adapt_transformers(module: Any) -> None:
    """transformers passes over a method that it does not know, so its folders get float weights."""
    stock = module.PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (layers := _quantized_layers(model)) and kwargs.get("state_dict") is None:
            kwargs["state_dict"] = _in_floats(model.state_dict(), layers)
        return stock(model, *args, **kwargs)

    module.PreTrainedModel.save_pretrained = save_pretrained


def _in_floats(state: dict[str, Tensor], layers: dict[str, QuantizedLinear]) -> dict[str, Tensor]:
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer.dequantize().cpu()
        for part in storage_parts(layer):
            state.pop(f"{name}.{part}", None)
    return state
