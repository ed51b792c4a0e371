"""Tells whether codes have a tensor beside them that may change their meaning.

Every tool has its own names for scales and zero points, so a list of them is never whole. Where no descriptor
vouches for a layer, any tensor that we do not understand is therefore reason enough to refuse its codes.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping

import torch

from kitchen_models._checkpoint.tensor_info import TensorInfo

INPUT_SCALES = ("input_scale", "scale_input")
# Of one element, these scale activations or a cache of them, and never the weight.
ACTIVATION_SCALES = (*INPUT_SCALES, "output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")

# Beside any weight.
_FOREIGN = re.compile(
    r"weight_(scale_\w+|s_rel|s_channel|codebook|correction|zeros?|zero_point)|pre_quant_scale", re.IGNORECASE
)
# Beside codes, whatever their descriptor says.
_CHANGES_CODES = re.compile(r"zero|offset|smooth|svd|codebook|g_idx|proj_(up|down)", re.IGNORECASE)
_QUANTIZING = re.compile(rf"scale|amax|absmax|quant|scb|{_CHANGES_CODES.pattern}", re.IGNORECASE)
_SCALE = re.compile(
    r"[._]*(w_?|weight_|q_?)?(scales?|scale_weight|zeros?|zero_points?|absmax)(_inv|_2)?", re.IGNORECASE
)
_CODES_SUFFIX = re.compile(r"_(blocks|packed|q?data|codes|q|quantized|fp8|int8)$")
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def could_be_codes(info: TensorInfo) -> bool:
    return is_fp8(info.dtype) or info.dtype in _INTEGERS


def is_foreign(part: str) -> bool:
    return bool(_FOREIGN.fullmatch(part))


def looks_quantizing(part: str) -> bool:
    return bool(_QUANTIZING.search(part))


def is_activation_scale(part: str, info: TensorInfo) -> bool:
    return part in ACTIVATION_SCALES and set(info.shape) <= {1}


class Companions:
    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self._tensors = tensors
        self._keys = sorted(key for key, info in tensors.items() if info.nbytes)
        # For each module, its tensors that are named as scales: one of each dtype.
        self._scales: dict[str, dict[torch.dtype, str]] = {}
        # For each module, any scale that is filed under `scales.<module>`.
        self._filed: dict[str, str] = {}
        for key in self._keys:
            stem, _, part = key.rpartition(".")
            if stem and _SCALE.fullmatch(part):
                self._scales.setdefault(stem, {})[tensors[key].dtype] = key
            first, _, rest = key.partition(".")
            if rest and _SCALE.fullmatch(first):
                self._filed[rest.removesuffix(".weight")] = key

    def _under(self, prefix: str) -> Iterator[tuple[str, TensorInfo]]:
        """The rest of each key that starts so."""
        for at in range(bisect_left(self._keys, prefix), len(self._keys)):
            if not self._keys[at].startswith(prefix):
                return
            yield self._keys[at][len(prefix) :], self._tensors[self._keys[at]]

    def of_described(self, parts: Collection[str], understood: Collection[str]) -> str | None:
        """Of a layer whose descriptor names its format. Its other tensors may be the model's own."""
        strangers = (part for part in parts if part not in understood)
        return next((part for part in strangers if is_foreign(part) or _CHANGES_CODES.search(part)), None)

    def of_weight(self, stem: str, weight: TensorInfo, understood: Collection[str]) -> str | None:
        """Of a `weight` that could be codes, and whose format nothing names."""
        is_scaled = "weight_scale" in understood
        for rest, info in self._under(f"{stem}." if stem else ""):
            if rest in understood or rest.startswith("comfy_attention."):
                continue
            if is_activation_scale(rest, info) and (is_scaled or rest in INPUT_SCALES):
                continue
            ordinary = rest.endswith((".weight", ".bias")) or _cast_alike(info.dtype, weight.dtype)
            if looks_quantizing(rest) or (len(weight.shape) > 1 and not ordinary):
                return rest
        return self._scale_under(f"{stem}_", weight) or self._filed.get(stem)

    def of_other(self, key: str) -> str | None:
        """Of a tensor not named `weight`, such as `qweight`, `weight._data` or `in_proj_weight`."""
        info = self._tensors[key]
        stem, _, part = key.rpartition(".")
        if not could_be_codes(info) or len(info.shape) < 2 or re.search("scale|zero", part):
            return None
        # A tensor subclass is saved as `weight._data`, and its own subclass one level further down.
        beside = self._scales.get(stem) or self._scales.get(stem.removesuffix("._data"), {})
        found = next((name for dtype, name in beside.items() if not _cast_alike(dtype, info.dtype)), None)
        name = _CODES_SUFFIX.sub("", key)
        return found or self._scale_under(f"{name}_", info) or self._scale_under(f"{key}.", info)

    def _scale_under(self, prefix: str, codes: TensorInfo) -> str | None:
        for rest, info in self._under(prefix):
            if _SCALE.fullmatch(rest) and not _cast_alike(info.dtype, codes.dtype):
                return prefix + rest
        return None


def _cast_alike(one: torch.dtype, other: torch.dtype) -> bool:
    """As in a model that was cast to FP8 whole."""
    return is_fp8(one) and one == other
