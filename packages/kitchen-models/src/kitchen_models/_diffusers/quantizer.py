"""Lets diffusers' `from_pretrained` load a folder of Kitchen's layers. Importing this imports diffusers.

The weight files are in ComfyUI's layout, and say all there is to say of each layer. The config only names us.
"""

from enum import Enum
from typing import Any

import torch
from diffusers.models.model_loading_utils import load_state_dict
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from kitchen_models._checkpoint.reader import split_state_dict
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight, fitted, moved
from kitchen_models._linear import set_weight
from kitchen_models._projections import adapt_fusing

_FORMAT_VERSION = 1


class _Method(str, Enum):
    # Without Kitchen, diffusers refuses this name, and its message then says what to import.
    KITCHEN = "kitchen_models"


class Config(QuantizationConfigMixin):
    def __init__(self, format_version: int = _FORMAT_VERSION, **_others: Any) -> None:
        if format_version != _FORMAT_VERSION:
            raise CheckpointError(
                f"quantization_config has format_version {format_version!r:.40}, and this Kitchen reads "
                f"{_FORMAT_VERSION}: upgrade kitchen-models"
            )
        self.quant_method = _Method.KITCHEN  # type: ignore[assignment]
        self.format_version = format_version

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class Quantizer(DiffusersQuantizer):
    """diffusers casts each float tensor, scales too, so a layer's parts are taken from the files directly."""

    requires_calibration = True
    use_keep_in_fp32_modules = True
    is_serializable = is_compileable = True
    is_trainable = supports_parallel_loading = False

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        # The files are mapped, not read. A layer's codes and scales may lie in different shards.
        state = {key: value for file in checkpoint_files for key, value in load_state_dict(file).items()}
        entries = split_state_dict(state)
        self._waiting = {key: value for key, value in entries.items() if isinstance(value, QuantizedWeight)}
        self._parts = state.keys() - entries.keys()
        return [key for key in loaded_keys if key not in self._parts]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state_dict.items() if key not in self._parts}

    def check_if_quantized_param(self, _model: Any, _value: Tensor, key: str, *_: Any, **__: Any) -> bool:  # type: ignore[override]
        return key in self._waiting

    def check_quantized_param_shape(self, *_: Any, **__: Any) -> bool:
        """Packed codes have another shape than their layer. `create_quantized_param` checks the true one."""
        return True

    def create_quantized_param(  # type: ignore[override]
        self, model: nn.Module, _value: Tensor, key: str, device: Any, *_: Any, **__: Any
    ) -> None:
        layer, weight = model.get_submodule(key.removesuffix(".weight")), self._waiting.pop(key)
        weight = fitted(weight, layer.weight.shape) if isinstance(layer, nn.Linear) else weight
        if not isinstance(layer, nn.Linear) or layer.weight.shape != weight.shape:
            raise CheckpointError(f"{key} is a quantized matrix of {weight.shape}, and its layer is {layer}")
        in_fp32 = not self._in_fp32.isdisjoint(key.split("."))
        set_weight(
            layer, moved(weight, torch.device(device)), torch.float32 if in_fp32 else layer.weight.dtype
        )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._in_fp32 = set(options["keep_in_fp32_modules"])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if self._waiting:
            raise CheckpointError(
                f"diffusers did not give {next(iter(self._waiting))} to Kitchen. A quantized layer cannot be "
                "offloaded to disk while it loads: load the model first, then call enable_group_offload"
            )
        # The flag would forbid casts and fused projections, both of which these layers take.
        model.is_quantized = False
        adapt_fusing(model)


def register() -> None:
    auto.AUTO_QUANTIZER_MAPPING[_Method.KITCHEN.value] = Quantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[_Method.KITCHEN.value] = Config
