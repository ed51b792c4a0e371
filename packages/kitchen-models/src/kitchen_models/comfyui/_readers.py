"""The parts of ComfyUI that read a model's weights as floats, although a loader may have quantized them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from kitchen_core._sdk import checks
from kitchen_models.comfyui._hooking import Site


def hook(site: Site) -> None:
    @site.wrapping("comfy.controlnet:ControlLora.pre_run", "self", "model")
    def pre_run(stock: Callable[..., None], control: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        """It copies the UNet's state, and would multiply by the bare codes."""
        stock(control, model, *args, **kwargs)
        sources = dict(model.diffusion_model.named_modules())
        for name, layer in control.control_model.named_modules():
            if (
                getattr(sources.get(name), "layout_type", None)
                and f"{name}.weight" not in control.control_weights
            ):
                layer.weight = nn.Parameter(sources[name].weight.dequantize(), requires_grad=False)

    @site.wrapping("comfy.model_patcher:ModelPatcher.get_key_patches", "self")
    def get_key_patches(stock: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
        """For merges. It takes each key for an attribute, which a quantized layer's scales are not."""
        layers = {name: m for name, m in patcher.model.named_modules() if getattr(m, "layout_type", None)}

        def is_attribute(key: str) -> bool:
            name, _, part = key.rpartition(".")
            return name not in layers or hasattr(layers[name], part)

        state = patcher.model_state_dict
        patcher.model_state_dict = lambda *a, **k: {
            key: x for key, x in state(*a, **k).items() if is_attribute(key)
        }
        try:
            return stock(patcher, *args, **kwargs)
        finally:
            del patcher.model_state_dict

    @site.wrapping("comfy.model_patcher:ModelPatcher.patch_hook_weight_to_device", "self")
    def patch_hook(stock: Callable[..., None], patcher: Any, *args: Any, **kwargs: Any) -> None:
        """ComfyUI asserts that a quantized layer is not updated in place, and does not say why."""
        try:
            stock(patcher, *args, **kwargs)
        except AssertionError:
            if not any(getattr(m, "layout_type", None) for m in patcher.model.modules()):
                raise
            allowed = "in floats, from a stock loader without KITCHEN_COMFYUI_QUANTIZE; or use Load LoRA"
            checks.refuse("a hook LoRA", "the model", "quantized", allowed)
