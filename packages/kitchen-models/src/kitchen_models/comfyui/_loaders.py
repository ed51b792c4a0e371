"""Quantizes a float model to ConvRot INT8 while ComfyUI loads it."""

import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn

from kitchen_core._sdk import FLOAT8S, FLOATS
from kitchen_models._checkpoint import policy
from kitchen_models._formats import TARGETS, moved, stored_tensors
from kitchen_models.comfyui import _layers, _readers, _settings
from kitchen_models.comfyui._hooking import Site, find

_LOG = logging.getLogger("kitchen")
# In `model_options`, which ComfyUI keeps to load the model again.
_OPTION = "kitchen_quantize"
_WIDE = "_kitchen_keeps_fp32"
_FORMAT = TARGETS["int8-convrot"]


@dataclass
class _Load:
    # Whether ComfyUI has been told to make quantized layers for a file that has none.
    is_ours: bool = False


_load: ContextVar[_Load | None] = ContextVar("the load that is to quantize", default=None)


def quantize(state: dict[str, Tensor], layers: list[str], device: torch.device) -> int:
    """In place, one tensor at a time. Returns how many of the linear `layers` are now INT8.

    Modulation is quantized too, since it is a third of Qwen-Image.
    """
    kept, count = policy.left_alone(layers, waived=policy.MODULATION), 0
    for name in (name for name in layers if name not in kept):
        weight = state.get(f"{name}.weight")
        if weight is None or weight.ndim != 2 or weight.dtype not in (*FLOATS, *FLOAT8S):
            continue
        if _FORMAT.obstacle(tuple(weight.shape)) or not weight.numel():
            continue
        values = weight.to(device)
        values = values.bfloat16() if values.dtype in FLOAT8S else values
        if values.isfinite().all():
            codes = moved(_FORMAT.quantize(values), weight.device)
            state |= {f"{name}.{part}": tensor for part, tensor in stored_tensors(codes).items()}
            count += 1
    return count


def _is_quantized(state: dict[str, Tensor], metadata: Any, prefix: str) -> bool:
    keys = [key for key in state if key.startswith(prefix)] or state
    return "_quantization_metadata" in (metadata or ()) or any(
        key.endswith(("comfy_quant", "scaled_fp8")) for key in keys
    )


def _make_linear(layer: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """ComfyUI's quantizable layer ignores its dtype, so it would narrow those that a model keeps in fp32."""
    stock(layer, *args, **kwargs)
    if kwargs.get("dtype") == torch.float32 != layer.factory_kwargs["dtype"]:
        layer.factory_kwargs["dtype"] = vars(layer)[_WIDE] = torch.float32
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.float(), requires_grad=False)


def hook(site: Site) -> None:
    always, prefix_of = _settings.quantizes(), find("comfy.model_detection:unet_prefix_from_state_dict")
    _readers.hook(site)
    gpu = find("comfy.model_management:get_torch_device")

    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs)
        state, options = given.arguments["sd"], given.arguments.get("model_options", {})
        if not options.get(_OPTION, always) or options.get("custom_operations") is not None:
            return stock(*args, **kwargs)
        if _is_quantized(state, given.arguments.get("metadata"), prefix_of(state)):
            return stock(*args, **kwargs)
        # What a loader was told of FP8 would round the layers that stay in floats, to no gain.
        given.arguments["model_options"] = {
            name: value for name, value in options.items() if value not in FLOAT8S
        }
        token = _load.set(_Load())
        try:
            return stock(*given.args, **given.kwargs)
        finally:
            _load.reset(token)

    def configure(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config, current = stock(*args, **kwargs), _load.get()
        if current and config is not None and not config.quant_config:
            config.quant_config, current.is_ours = {"mixed_ops": True}, True
        return config

    @site.wrapping("comfy.model_base:BaseModel.load_model_weights", "self", "sd")
    def fill(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (current := _load.get()) or not current.is_ours:
            return stock(model, *args, **kwargs)

        # By now the keys are the model's own, and the model says which of them are linear layers.
        def convert(denoiser: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
            layers = [
                name
                for name, layer in denoiser.named_modules()
                if type(layer).__name__ == "Linear"
                and hasattr(layer, "_full_precision_mm")
                and not hasattr(layer, _WIDE)
            ]
            device = (
                gpu() if _layers.has_kernel("quantize_int8_convrot_weight", gpu()) else torch.device("cpu")
            )
            _LOG.info(
                "Kitchen quantized %d of %d linears to INT8", quantize(state, layers, device), len(layers)
            )

        with model.diffusion_model.register_load_state_dict_pre_hook(convert):
            return stock(model, *args, **kwargs)

    @site.wrapping("comfy.ops:mixed_precision_ops")
    def make(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ops, current = stock(*args, **kwargs), _load.get()
        if current and current.is_ours and not kwargs.get("full_precision_mm"):
            ops.Linear.__init__ = partialmethod(_make_linear, ops.Linear.__init__)
        return ops

    for name in ("load_diffusion_model_state_dict", "load_state_dict_guess_config"):
        site.wrapping(f"comfy.sd:{name}", "sd")(load)
    for name in ("model_config_from_unet", "model_config_from_diffusers_unet"):
        site.wrapping(f"comfy.model_detection:{name}", "state_dict")(configure)


class _Loader:
    CATEGORY = "model/loaders"
    FUNCTION = "load"
    FOLDER: str
    INPUT: str

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple[Any, ...]]]:
        return {"required": {cls.INPUT: (find("folder_paths").get_filename_list(cls.FOLDER),)}}

    def path(self, name: str) -> str:
        return find("folder_paths").get_full_path_or_raise(self.FOLDER, name)


class KitchenDiffusionModelLoader(_Loader):
    DESCRIPTION = "Loads a diffusion model, and quantizes float or unscaled FP8 weights to ConvRot INT8."
    RETURN_TYPES = ("MODEL",)
    FOLDER, INPUT = "diffusion_models", "unet_name"

    def load(self, unet_name: str) -> tuple[Any]:
        return (find("comfy.sd").load_diffusion_model(self.path(unet_name), model_options={_OPTION: True}),)


class KitchenCheckpointLoader(_Loader):
    DESCRIPTION = "Loads an all-in-one checkpoint, and quantizes its diffusion model to ConvRot INT8."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FOLDER, INPUT = "checkpoints", "ckpt_name"

    def load(self, ckpt_name: str) -> tuple[Any, ...]:
        embeddings = find("folder_paths").get_folder_paths("embeddings")
        return find("comfy.sd").load_checkpoint_guess_config(
            self.path(ckpt_name), embedding_directory=embeddings, model_options={_OPTION: True}
        )[:3]
