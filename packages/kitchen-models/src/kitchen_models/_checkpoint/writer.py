"""Writes a safetensors file one tensor at a time, and atomically.

The safetensors library cannot: it wants every tensor in memory at once.
"""

import ctypes
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import checks
from kitchen_models._checkpoint.container import (
    DTYPES,
    HEADER_KEY,
    HEADER_LIMIT_BYTES,
    past_a_limit,
)
from kitchen_models._checkpoint.descriptors import key_of, split_key
from kitchen_models._checkpoint.destination import Destination
from kitchen_models._checkpoint.reader import files_behind, split_state_dict
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight, stored_tensors

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def save_checkpoint(
    state: Mapping[str, Tensor | QuantizedWeight],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a state dict as ComfyUI's quantized safetensors, whole or not at all.

    A `QuantizedWeight` goes under its key `<layer>.weight`. Nothing is written that would not read back.
    A file that exists is refused, unless `overwrite` is given.
    """
    checks.one_of("save_checkpoint", "overwrite", overwrite, (True, False))
    if not isinstance(state, Mapping):
        checks.refuse("save_checkpoint", "state", f"of type {type(state).__name__}", "a state dict")
    destination = Destination(Path(path), overwrite, files_behind(state))
    tensors: dict[str, Tensor] = {}
    for key, value in state.items():
        if not isinstance(key, str):
            raise CheckpointError(f"the key {key!r:.80} is not a string")
        for name, tensor in flatten(key, value).items():
            if name in tensors:
                raise CheckpointError(f"{name} is both an entry and a part of a quantized weight")
            if tensor.is_meta:
                raise CheckpointError(f"{name} is on the meta device, so it has no values to write")
            tensors[name] = tensor
    split_state_dict(tensors)
    layout = {key: info_of(tensor) for key, tensor in tensors.items()}
    write(destination, layout, tensors.items(), metadata or {})


def flatten(key: str, value: Tensor | QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that store an entry, by their keys."""
    if not isinstance(value, QuantizedWeight):
        if not isinstance(value, Tensor) or value.dtype not in _DTYPE_NAMES:
            came = getattr(value, "dtype", type(value).__name__)
            raise CheckpointError(
                f"{key} is {came}; it must be a QuantizedWeight or a tensor that safetensors holds"
            )
        return {key: value}
    layer, part = split_key(key)
    if part != "weight":
        raise CheckpointError(f"{key} is a QuantizedWeight; its key must end in .weight")
    try:
        return {key_of(layer, name): tensor for name, tensor in stored_tensors(value).items()}
    except ck.ArgumentError as error:
        raise CheckpointError(f"{key} is in no format that Kitchen has. {error}") from None


def info_of(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tensor.dtype, tuple(tensor.shape))


def size_of(layout: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> int:
    return _header(layout, metadata)[2]


def write(
    destination: Destination,
    layout: Mapping[str, TensorInfo],
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """`tensors` gives each key of `layout` once, in any order."""
    header, offsets, size = _header(layout, metadata)
    with destination.open(size) as file:
        file.write(header)
        for key, tensor in tensors:
            assert info_of(tensor) == layout[key], key
            file.seek(len(header) + offsets.pop(key))
            _write_bytes(file, tensor)
            del tensor  # Before the next one is made.
        assert not offsets, offsets


def _header(
    layout: Mapping[str, TensorInfo], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int], int]:
    """The header, each tensor's offset after it, and the size of the file."""
    for name, value in metadata.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise CheckpointError(f"the metadata has {name!r}: {value!r:.80}; it must map strings to strings")
    if HEADER_KEY in metadata:
        raise CheckpointError(f"the metadata has {HEADER_KEY}, which would override the layers' descriptors")
    if "__metadata__" in layout:
        raise CheckpointError("a tensor is named __metadata__, which the format reserves")
    fields: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    offsets, end = {}, 0
    # The widest elements first, after a header padded to 8 bytes: then each tensor is aligned, with no gaps.
    for key in sorted(layout, key=lambda key: (-layout[key].dtype.itemsize, key)):
        info, offsets[key] = layout[key], end
        if fault := past_a_limit(key, info.shape):
            raise CheckpointError(fault)
        end += info.nbytes
        fields[key] = {
            "dtype": _DTYPE_NAMES[info.dtype],
            "shape": info.shape,
            "data_offsets": [offsets[key], end],
        }
    try:
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise CheckpointError(f"a key or the metadata is not valid Unicode: {error}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT_BYTES:
        raise CheckpointError(f"the header would have {len(text)} bytes; the limit is {HEADER_LIMIT_BYTES}")
    return len(text).to_bytes(8, "little") + text, offsets, 8 + len(text) + end


def _write_bytes(file: BinaryIO, tensor: Tensor) -> None:
    packed = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if packed.nbytes:
        file.write((ctypes.c_char * packed.nbytes).from_address(packed.data_ptr()))
