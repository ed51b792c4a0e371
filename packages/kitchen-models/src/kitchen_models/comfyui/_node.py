"""The node that selects INT8 or Sol attention for a model."""

import sys
from pathlib import Path
from typing import Any

from kitchen_core._sdk import checks
from kitchen_models._attention_settings import Attention
from kitchen_models.comfyui import _settings
from kitchen_models.comfyui._attention import INT8_FROM
from kitchen_models.comfyui._override import SLOT, Override

_KINDS = ("int8", "sol")
_MOST_TOKENS = 1 << 20
_NO_FILE = "none"


def _number(default: float, low: float, high: float, step: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    limits = {"default": default, "min": low, "max": high, "step": step, "tooltip": tooltip}
    return "INT" if isinstance(default, int) else "FLOAT", limits


def _calibrations() -> dict[str, Path]:
    """The files in ComfyUI's models/kitchen. A workflow can name no other."""
    models = getattr(sys.modules.get("folder_paths"), "models_dir", None)
    return {path.name: path for path in sorted(Path(models, "kitchen").glob("*.json"))} if models else {}


class KitchenAttention:
    """A ComfyUI node: MODEL in, MODEL out. Saved workflows hold its inputs by position, so only append."""

    DESCRIPTION = "Runs the model's attention on Kitchen's kernels: dense INT8, or sparse Sol-Attn."
    CATEGORY = "advanced/model"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple[Any, ...]]]:
        exact = "sol: conditioning tokens that stay exact. N is the first N, and -N the last."
        calibration = "sol: a file from km.calibrate, in models/kitchen. It replaces tau and its settings."
        return {
            "required": {"model": ("MODEL",), "attention": (list(_KINDS),)},
            "optional": {
                "tau": _number(1.0, -4.0, 4.0, 0.05, "sol: larger is quicker and less exact."),
                "dense_fraction": _number(
                    0.2, 0.0, 1.0, 0.01, "sol: this first part of sampling stays dense."
                ),
                "exact_tokens": _number(0, -_MOST_TOKENS, _MOST_TOKENS, 1, exact),
                "token_aug": _number(0, 0, 256, 64, "sol: single keys to attend exactly, beyond the blocks."),
                "sparse_from": _number(
                    Attention.sparse_from, 0, _MOST_TOKENS, 1, "sol: fewer keys stay dense."
                ),
                "int8_from": _number(INT8_FROM, 0, _MOST_TOKENS, 1, "Fewer keys stay in 16 bits."),
                "calibration": ([_NO_FILE, *_calibrations()], {"default": _NO_FILE, "tooltip": calibration}),
            },
        }

    @classmethod
    def IS_CHANGED(cls, calibration: str = _NO_FILE, **_: Any) -> float:
        path = _calibrations().get(calibration)
        return path.stat().st_mtime if path else 0.0

    def patch(
        self,
        model: Any,
        attention: str,
        tau: float = 1.0,
        dense_fraction: float = 0.2,
        exact_tokens: int = 0,
        token_aug: int = 0,
        sparse_from: int = Attention.sparse_from,
        int8_from: int = INT8_FROM,
        calibration: str = _NO_FILE,
    ) -> tuple[Any]:
        files = _calibrations()
        checks.one_of("KitchenAttention", "attention", attention, _KINDS)
        checks.one_of("KitchenAttention", "calibration", calibration, (_NO_FILE, *files))
        if not 0 <= dense_fraction <= 1:
            checks.refuse("KitchenAttention", "dense_fraction", repr(dense_fraction), "from 0 to 1")
        if _settings.is_turned_off():
            return (model,)
        settings, first_sigma = Attention(int8_from=int8_from), 0.0
        if attention == "sol":
            exact = (
                slice(exact_tokens)
                if exact_tokens > 0
                else slice(exact_tokens, None)
                if exact_tokens
                else None
            )
            settings = (
                Attention.load(files[calibration])
                if calibration in files
                else Attention(tau=tau, exact_tokens=exact, token_aug=token_aug, sparse_from=sparse_from)
            )
            first_sigma = float(model.get_model_object("model_sampling").percent_to_sigma(dense_fraction))
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        previous = options.get(SLOT)
        # The last of several of these nodes decides.
        previous = previous.previous if isinstance(previous, Override) else previous
        options[SLOT] = Override(settings, int8_from, first_sigma, previous)
        model.remove_wrappers_with_key("apply_model", "kitchen")
        model.add_wrapper_with_key("apply_model", "kitchen", options[SLOT].step)
        return (model,)
