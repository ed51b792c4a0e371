"""Undoes `optimize`, as far as the weights allow."""

from functools import partial
from typing import Any

import torch

from kitchen_core._sdk import checks
from kitchen_models._diffusers import routing
from kitchen_models._diffusers.components import components_of
from kitchen_models._diffusers.override import has_foreign_forward
from kitchen_models._linear import QuantizedLinear, set_float_weight
from kitchen_models._projections import forget_fusing
from kitchen_models._quantize import check_blocks_not_offloaded
from kitchen_models._report import Report, size_bytes


@torch.no_grad()
def restore(target: Any, *, linears: bool = True) -> Report:
    """Give a pipeline or model back to PyTorch, in place.

    With `linears`, quantized layers become float ones again. Their weights keep the rounding.
    """
    checks.one_of("restore", "linears", linears, (True, False))
    parts = components_of("restore", target)
    models = {name: model for group in parts for name, model in group.items()}
    for prefix, model in models.items():
        check_blocks_not_offloaded("restore", prefix, model)
    modules = {name: m for prefix, model in models.items() for name, m in model.named_modules(prefix=prefix)}
    for name, module in modules.items():
        if linears and getattr(module, "merged_adapters", None):
            checks.refuse("restore", name, "fused with an adapter", "unfused, or its adapter unloaded")
    before, changed = size_bytes(models.values()), {}
    routing.count_steps(target, parts.denoisers.values(), None)
    for name, module in modules.items():
        if isinstance(vars(module).get("forward"), partial) and not has_foreign_forward(module):
            for method, value in list(vars(module).items()):
                if isinstance(value, partial) and getattr(value.func, "__module__", "").startswith(
                    __package__
                ):
                    del vars(module)[method]
            changed[name] = "its own forward"
        if linears:
            forget_fusing(module)
            if isinstance(module, QuantizedLinear):
                set_float_weight(module, module.dequantize())
                changed[name] = "floats, still rounded as its codes were"
    return Report(changed, {}, before, size_bytes(models.values()))
