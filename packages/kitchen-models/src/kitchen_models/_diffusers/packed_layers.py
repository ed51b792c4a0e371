"""Takes over the layers that diffusers loaded from GGUF, and says how every packed layer is to run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kitchen_core._sdk import GGUF_TYPES
from kitchen_models._formats import FORMATS, gguf
from kitchen_models._linear import QuantizedLinear, how_it_runs, set_weight, weight_of
from kitchen_models._projections import adapt_fusing

_BF16 = 30


def _plain(parameter: Any) -> torch.Tensor:
    """diffusers keeps bf16 tensors as bytes too."""
    if not hasattr(parameter, "quant_type"):
        return parameter
    data = parameter.as_tensor()
    return data.view(torch.bfloat16) if parameter.quant_type == _BF16 else data


def _take_over(layer: Any) -> bool:
    kind = getattr(layer.weight, "quant_type", None)
    if type(layer).__name__ != "GGUFLinear" or kind not in GGUF_TYPES:
        return False
    dtype, shape = layer.compute_dtype, (layer.out_features, layer.in_features)
    if layer.bias is not None:
        layer.bias = nn.Parameter(_plain(layer.bias).to(dtype), requires_grad=False)
    vars(layer).pop("device", None)
    set_weight(layer, gguf.weight_of(_plain(layer.weight), int(kind), shape), dtype)
    return True


def adopt(models: Mapping[str, nn.Module], recode: bool) -> Iterator[tuple[str, str]]:
    """The layers that changed, each with how it now runs."""
    for prefix, model in models.items():
        for name, layer in model.named_modules(prefix=prefix):
            taken = isinstance(layer, nn.Linear) and _take_over(layer)
            if isinstance(layer, QuantizedLinear) and FORMATS[layer.weight_format].recodes:
                was, layer.recode = layer.recode, recode
                if taken or was != recode:
                    yield name, how_it_runs(weight_of(layer))
        adapt_fusing(model)
