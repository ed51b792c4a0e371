"""Builds a diffusers model from a ComfyUI checkpoint.

diffusers renames the weights, splits fused ones and swaps halves, but knows nothing of scales. So its
converter gets a stand-in for each quantized weight, a list of row numbers. Codes and scales follow the rows.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kitchen_core._sdk import FLOATS, checks
from kitchen_models._checkpoint.policy import uncompiled
from kitchen_models._checkpoint.reader import Checkpoint, as_shaped
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight, pick_rows
from kitchen_models._load import Entry, assign, check_fit, find_prefix, is_marker, targets_of

_OP = "from_single_file"
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_Model = TypeVar("_Model", bound=nn.Module)


class _Rows(Tensor):
    """int64 (N, 2): for each row, the number of its weight and its place there."""


def from_single_file(
    model_class: type[_Model],
    path: str | os.PathLike[str],
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    subfolder: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    **converter_options: Any,
) -> _Model:
    """Like diffusers' `from_single_file`, but quantized layers stay so, with their scales and rotations.

    `config` and `subfolder` name a repository or folder with the model's config.json; a dict will do too.
    `converter_options` go to diffusers' converter of names, such as MiniMax H3's `qkv_layout`.
    """
    from accelerate import init_empty_weights  # type: ignore[import-untyped]
    from diffusers import ModelMixin

    if not (isinstance(model_class, type) and issubclass(model_class, ModelMixin)):
        checks.refuse(_OP, "model_class", repr(model_class), "a diffusers model class")
    checks.one_of(_OP, "dtype", dtype, FLOATS)
    convert = _converter_of(model_class)
    options = set(inspect.signature(convert).parameters if convert else ()) - {
        "checkpoint",
        "config",
        "kwargs",
    }
    for name in converter_options.keys() - options:
        checks.refuse(_OP, "a keyword", repr(name), checks.either(["subfolder", "dtype", *sorted(options)]))
    builder: Any = model_class
    with Checkpoint(path) as checkpoint:
        if not isinstance(config, Mapping):
            config = builder.load_config(os.fspath(config), subfolder=subfolder)
        with init_empty_weights(include_buffers=False):
            model = builder.from_config(config)
        _set_dtypes(model, dtype)
        targets = targets_of(model)
        stored = {uncompiled(key): key for key in checkpoint}
        keys = _under(find_prefix(stored, targets), stored)
        renamed = False
        if convert and (found := len(targets.keys() & keys.keys())) < len(targets):
            convert = partial(convert, config=dict(model.config), **converter_options)
            others = _under(next((p for p in _PREFIXES if _under(p, stored)), ""), stored)
            outline = {
                name: torch.empty(checkpoint.shape(key), device="meta") for name, key in others.items()
            }
            # Otherwise it is in diffusers' layout with a tensor missing, and converting would garble it.
            if found < len(targets) / 2 or _names_after(convert, outline, targets) > found:
                keys, renamed = others, True
        entries = {
            name: checkpoint[key]
            for name, key in keys.items()
            if name in targets or not is_marker(name, checkpoint.shape(key))
        }
    if renamed:
        entries = _in_diffusers_layout(convert, entries)
    for key in entries.keys() & targets.keys():
        entries[key] = as_shaped(checkpoint, entries[key], targets[key].shape)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    shapes = {
        key: tuple(entry.shape)
        for key, entry in entries.items()
        if key in targets or not any(re.search(pattern, key) for pattern in ignored)
    }
    check_fit(path, shapes, targets, strict=True)
    assign(model, shapes, entries.pop, _outside_blocks(model))
    return model.eval()


def _under(prefix: str, keys: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(prefix): key for name, key in keys.items() if name.startswith(prefix)}


def _names_after(convert: Callable[..., Any], state: dict[str, Tensor], targets: Mapping[str, Tensor]) -> int:
    """How many of the model's names the converter would give."""
    try:
        return len(targets.keys() & convert(checkpoint=state).keys())
    except (LookupError, RuntimeError, ValueError):
        return 0


def _set_dtypes(model: Any, dtype: torch.dtype) -> None:
    """Those that `from_pretrained` gives. Buffers that the model computes for itself stay as they are."""
    in_fp32 = set(model._keep_in_fp32_modules or ())
    for key, tensor in targets_of(model).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if in_fp32 & set(key.split(".")) else dtype)


def _outside_blocks(model: Any) -> set[str]:
    """Embedders and heads are dequantized: models and pipelines cast their inputs to those weights' dtype."""
    kinds = {*(model._no_split_modules or ()), *model._repeated_blocks}
    blocks = tuple(f"{name}." for name, module in model.named_modules() if type(module).__name__ in kinds)
    return {name for name, _ in model.named_modules() if blocks and not name.startswith(blocks)}


def _converter_of(model_class: type) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as classes

    known: Any = (classes[base.__name__] for base in model_class.__mro__ if base.__name__ in classes)
    return next((entry["checkpoint_mapping_fn"] for entry in known), None)


def _in_diffusers_layout(convert: Callable[..., Any], entries: dict[str, Entry]) -> dict[str, Entry]:
    """Empties `entries`, so that a weight which is split or reordered is never held twice for long."""
    weights: dict[int, QuantizedWeight] = {}
    state: dict[str, Tensor] = {}
    for number, key in enumerate(list(entries)):
        entry = entries.pop(key)
        if not isinstance(entry, QuantizedWeight):
            state[key] = entry
        elif len(entry.shape) != 2:
            state[key] = entry.dequantize()
        else:
            weights[number], rows = entry, torch.arange(entry.shape[0])
            state[key] = torch.stack((torch.full_like(rows, number), rows), 1).as_subclass(_Rows)
    try:
        converted = convert(checkpoint=state)
    except (LookupError, RuntimeError) as error:
        raise CheckpointError(f"diffusers cannot convert this file for that model: {error!r}") from error

    uses: dict[int, list[tuple[str, Tensor]]] = {}
    for key, value in converted.items():
        if not isinstance(value, _Rows):
            entries[key] = value
            continue
        value = value.as_subclass(Tensor)
        if value.dtype != torch.int64 or value.shape[1:] != (2,) or len(value[:, 0].unique()) != 1:
            raise CheckpointError(
                f"diffusers makes {key} by more than picking rows of one weight, "
                "so it cannot stay quantized: run `kitchen convert --to bf16` first"
            )
        uses.setdefault(int(value[0, 0]), []).append((key, value[:, 1]))
    for number, parts in uses.items():
        weight = weights.pop(number)
        entries.update({key: _pick(weight, rows) for key, rows in parts})
    return entries


def _pick(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    return weight if torch.equal(rows, torch.arange(weight.shape[0])) else pick_rows(weight, rows)
