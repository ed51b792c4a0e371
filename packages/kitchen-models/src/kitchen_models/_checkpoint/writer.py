"""Writes a safetensors file one tensor at a time, and atomically.

The safetensors library cannot: it wants every tensor in memory at once.
"""

import ctypes
import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from kitchen_models._checkpoint.container import DTYPES, HEADER_KEY, HEADER_LIMIT_BYTES, TensorInfo
from kitchen_models._checkpoint.descriptors import key_of
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.reader import split_state_dict
from kitchen_models._checkpoint.weight import FORMAT_NAMES, QuantizedWeight, stored_tensors

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def save_checkpoint(
    state: Mapping[str, Tensor | QuantizedWeight],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a state dict as ComfyUI's quantized safetensors. `path` is replaced whole, or not at all.

    A `QuantizedWeight` goes under its key `<layer>.weight`. Nothing is written that would not read back.
    """
    tensors: dict[str, Tensor] = {}
    for key, value in state.items():
        for name, tensor in flatten(key, value).items():
            if name in tensors:
                raise CheckpointError(f"{name} is both an entry and a part of a quantized weight")
            tensors[name] = tensor
    split_state_dict(tensors)
    write(
        Path(path), {key: info_of(tensor) for key, tensor in tensors.items()}, tensors.items(), metadata or {}
    )


def flatten(key: str, value: Tensor | QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that store an entry, by their keys."""
    if not isinstance(value, QuantizedWeight):
        if not isinstance(value, Tensor) or value.dtype not in _DTYPE_NAMES:
            came = getattr(value, "dtype", type(value).__name__)
            raise CheckpointError(
                f"{key} is {came}; it must be a QuantizedWeight or a tensor that safetensors holds"
            )
        return {key: value}
    layer, _, part = key.rpartition(".")
    if part != "weight":
        raise CheckpointError(f"{key} is a QuantizedWeight; its key must end in .weight")
    if value.codes.dtype not in FORMAT_NAMES:
        raise CheckpointError(f"{key} has codes of {value.codes.dtype}; they must be int8, e4m3fn or e5m2")
    return {key_of(layer, name): tensor for name, tensor in stored_tensors(value).items()}


def info_of(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tensor.dtype, tuple(tensor.shape))


def write(
    path: Path,
    layout: Mapping[str, TensorInfo],
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """`tensors` gives each key of `layout` once, in any order."""
    header, offsets, size = _header(layout, metadata)
    with _replacing(path, size) as file:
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
        end += info.nbytes
        fields[key] = {
            "dtype": _DTYPE_NAMES[info.dtype],
            "shape": info.shape,
            "data_offsets": [offsets[key], end],
        }
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT_BYTES:
        raise CheckpointError(f"the header would have {len(text)} bytes; the limit is {HEADER_LIMIT_BYTES}")
    return len(text).to_bytes(8, "little") + text, offsets, 8 + len(text) + end


def _write_bytes(file: BinaryIO, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise CheckpointError("a tensor is on the meta device, so it has no values to write")
    packed = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if packed.nbytes:
        file.write((ctypes.c_char * packed.nbytes).from_address(packed.data_ptr()))


@contextmanager
def _replacing(path: Path, size: int) -> Iterator[BinaryIO]:
    """A file beside `path` that takes its place once it is whole and on the disk."""
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path} is not a regular file; name the file to write")
    if not path.parent.is_dir():
        raise CheckpointError(f"the folder {path.parent} does not exist")
    disk = shutil.disk_usage(path.parent)
    # Some network file systems report no size at all.
    if disk.total and disk.free < size:
        raise OSError(errno.ENOSPC, f"{path} needs {size} bytes, and its disk has {disk.free} free")
    partial = path.with_name(f"{path.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
