"""The tensors of a safetensors or GGUF file, or of a set of shards, read one at a time."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kitchen_models._checkpoint import gguf, shards
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import CheckpointError

# The format's own limit.
HEADER_LIMIT_BYTES = 100_000_000
KEY_LIMIT_CHARACTERS = 1024
RANK_LIMIT = 32
# The file's size bounds the extents of every other tensor.
_EMPTY_EXTENT_LIMIT = 1 << 31
HEADER_KEY = "_quantization_metadata"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_OTHER_FILES = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a pickle or a zip archive, which Kitchen never loads. Get the model as safetensors"
    ),
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
    (b"<!doctype", b"<!DOCTYPE", b"<html", b"<?xml"): "a web page. Download the file itself",
}


class Container:
    """`path` is a file, a shard, the index of the shards, or a folder that holds one model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._model = shards.find_model(self.path, _keys_of)
        self.files = self._model.files
        self.tensors: dict[str, TensorInfo] = {}
        self.metadata: dict[str, str] = {}
        # Each shard may describe its own layers.
        self.quantization_headers: list[str] = []
        self._homes: dict[str, tuple[Path, Any]] = {}
        self.is_gguf = False
        with ExitStack() as stack:
            for file in self.files:
                self._add(file, stack.enter_context(_open(file)))
            if missing := self._model.listed - self.tensors.keys():
                raise CheckpointError(
                    f"{self._model.index_file} lists {min(missing):.200}, which no shard holds"
                )
            self._stack = stack.pop_all()

    def _add(self, file: Path, handle: Any) -> None:
        metadata = dict(handle.metadata() or {})
        if text := metadata.pop(HEADER_KEY, "").strip("\ufeff\0 \t\r\n"):
            self.quantization_headers.append(text)
        self.metadata.update({name: value for name, value in metadata.items() if name not in self.metadata})
        self.is_gguf |= isinstance(handle, gguf.File)
        if isinstance(handle, gguf.File) and handle.shards > len(self.files):
            raise CheckpointError(
                f"{file} is one of {handle.shards} shards. Put them in one folder, with names that end "
                f"as in -00001-of-{handle.shards:05}.gguf"
            )
        for key, info in (
            handle.tensors.items() if isinstance(handle, gguf.File) else _tensors_of(file, handle)
        ):
            if fault := past_a_limit(key, info.shape):
                raise CheckpointError(f"{file}: {fault}")
            if key in self._homes:
                raise CheckpointError(f"{file}: {key} is in {self._homes[key][0].name} as well")
            self.tensors[key] = info
            self._homes[key] = file, handle

    def read(self, key: str) -> Tensor:
        file, handle = self._homes[key]
        try:
            with torch.device("cpu"):
                return handle.get_tensor(key)
        except SafetensorError as error:
            raise CheckpointError(f"{file}: cannot read {key}: {error}") from error

    def belongings(self) -> list[Path]:
        return shards.belongings(self.path, self._model)

    def close(self) -> None:
        self._stack.close()


def _tensors_of(file: Path, handle: Any) -> Iterator[tuple[str, TensorInfo]]:
    for key in handle.offset_keys():
        view = handle.get_slice(key)
        if view.get_dtype() not in DTYPES:
            raise CheckpointError(f"{file}: {key:.200} is of dtype {view.get_dtype()}, which Kitchen lacks")
        yield key, TensorInfo(DTYPES[view.get_dtype()], tuple(view.get_shape()))


def past_a_limit(key: str, shape: Sequence[int]) -> str | None:
    if len(key) > KEY_LIMIT_CHARACTERS:
        return f"the key {key:.60}... has {len(key)} characters; the limit is {KEY_LIMIT_CHARACTERS}"
    if len(shape) > RANK_LIMIT:
        return f"{key} has {len(shape)} dimensions; the limit is {RANK_LIMIT}"
    if 0 in shape and math.prod(filter(None, shape)) > _EMPTY_EXTENT_LIMIT:
        return f"{key} is empty, with the impossible shape {tuple(shape)}"
    return None


def _keys_of(path: Path) -> list[str]:
    with _open(path) as handle:
        return handle.keys()


def _open(path: Path) -> Any:
    shards.require_file(path)
    with path.open("rb") as file:
        if file.peek(len(gguf.MAGIC)).startswith(gguf.MAGIC):
            return gguf.File(path)
        try:
            # With the default, a memory map, all that was ever read would count as this process's memory.
            return safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise CheckpointError(f"{path} is {_diagnose(file, path.stat().st_size, str(error))}") from error


def _diagnose(file: BinaryIO, size: int, complaint: str) -> str:
    start = file.read(32)
    header_bytes = int.from_bytes(start[:8], "little")
    if size < 8:
        return f"truncated: it has {size} bytes"
    if start[8:9] != b"{" or header_bytes > HEADER_LIMIT_BYTES:
        for magic, kind in _OTHER_FILES.items():
            if start.removeprefix(b"\xef\xbb\xbf").startswith(magic):
                return kind
    if start[8:9] != b"{":
        return "not a safetensors file, nor GGUF"
    if header_bytes > HEADER_LIMIT_BYTES:
        return f"malformed: it claims a header of {header_bytes} bytes, and the limit is {HEADER_LIMIT_BYTES}"
    if header_bytes > size - 8:
        return f"truncated: its header needs {header_bytes + 8} bytes, and it has {size}"
    if "not fully covered" not in complaint:
        return f"malformed: {complaint:.300}"
    # The library has found nothing else wrong with the header.
    file.seek(8)
    header = json.loads(file.read(header_bytes))
    ends = [info["data_offsets"][1] for key, info in header.items() if key != "__metadata__"]
    needed = 8 + header_bytes + max(ends, default=0)
    if size < needed:
        return f"truncated: its tensors need {needed} bytes, and it has {size}. Download it again"
    return (
        f"too long: the format allows nothing after the last tensor, and it has {size - needed} more bytes. "
        f"Cut it to {needed}, or download it again"
    )
