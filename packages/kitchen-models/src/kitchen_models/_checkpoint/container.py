"""The tensors of a safetensors file, or of a set of shards, read one at a time."""

import json
import math
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kitchen_models._checkpoint.errors import CheckpointError

# The format's own limit.
HEADER_LIMIT_BYTES = 100_000_000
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
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
_OTHER_FILES = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a pickle or a zip archive, which Kitchen never loads. Get the model as safetensors"
    ),
    (b"GGUF",): "a GGUF file. Get the model as safetensors",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
    (b"<!doctype", b"<!DOCTYPE", b"<html", b"<?xml"): "a web page. Download the file itself",
}


class TensorInfo(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Container:
    """`path` is a file, a shard, the index of the shards, or a folder that holds one model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.files, listed = _find_files(self.path)
        self.tensors: dict[str, TensorInfo] = {}
        self.metadata: dict[str, str] = {}
        # Each shard may describe its own layers.
        self.quantization_headers: list[str] = []
        self._homes: dict[str, tuple[Path, Any]] = {}
        with ExitStack() as stack:
            for file in self.files:
                self._add(file, stack.enter_context(_open(file)))
            if missing := sorted(listed - self.tensors.keys()):
                raise CheckpointError(f"{self.path}: the index lists {missing[0]}, which no shard holds")
            self._stack = stack.pop_all()

    def _add(self, file: Path, handle: Any) -> None:
        metadata = dict(handle.metadata() or {})
        if HEADER_KEY in metadata:
            self.quantization_headers.append(metadata.pop(HEADER_KEY))
        self.metadata = metadata | self.metadata
        for key in handle.offset_keys():
            if key in self._homes:
                raise CheckpointError(f"{file}: {key} is in {self._homes[key][0].name} as well")
            view = handle.get_slice(key)
            if view.get_dtype() not in DTYPES:
                raise CheckpointError(f"{file}: {key} is of dtype {view.get_dtype()}, which Kitchen lacks")
            self.tensors[key] = TensorInfo(DTYPES[view.get_dtype()], tuple(view.get_shape()))
            self._homes[key] = file, handle

    def read(self, key: str) -> Tensor:
        file, handle = self._homes[key]
        try:
            with torch.device("cpu"):
                return handle.get_tensor(key)
        except SafetensorError as error:
            raise CheckpointError(f"{file}: cannot read {key}: {error}") from error

    def close(self) -> None:
        self._stack.close()


def _find_files(path: Path) -> tuple[list[Path], set[str]]:
    """The safetensors files, and the keys that an index promises."""
    if path.is_dir():
        path = _only_model_in(path)
    if path.suffix.lower() == ".json":
        return _read_index(path)
    if shard := _SHARD.fullmatch(path.name):
        numbers = sorted({*range(1, int(shard[4]) + 1), int(shard[2])})
        # A set that is numbered from 0 has no last number.
        if path.with_name(f"{shard[1]}00000{shard[3]}").exists():
            last = path.with_name(f"{shard[1]}{shard[4]}{shard[3]}")
            numbers = list(range(int(shard[4]) + last.exists()))
        return [path.with_name(f"{shard[1]}{number:05}{shard[3]}") for number in numbers], set()
    return [path], set()


def _only_model_in(folder: Path) -> Path:
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in visible if re.search(r"\.safetensors\.index(\.\w+)?\.json$", path.name)]
    files = [path for path in visible if path.suffix.lower() in (".safetensors", ".sft")]
    shards = {(shard[1], shard[3]): path for path in files if (shard := _SHARD.fullmatch(path.name))}
    indexed = {file for index in indexes for file in _read_index(index)[0]}
    loose = [path for path in files if not _SHARD.fullmatch(path.name)] + list(shards.values())
    models = indexes + [path for path in loose if path not in indexed]
    if len(models) != 1:
        found = ", ".join(path.name for path in models)
        raise CheckpointError(f"{folder} holds " + (f"{found}: name one" if found else "no safetensors file"))
    return models[0]


def _read_index(path: Path) -> tuple[list[Path], set[str]]:
    _require_file(path)
    try:
        with path.open("rb") as file:
            homes = json.loads(file.read(HEADER_LIMIT_BYTES))["weight_map"]
        names = sorted({Path(name) for name in homes.values()})
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        names = []
    if not names:
        raise CheckpointError(f"{path} is not an index of shards: JSON with a weight_map from keys to files")
    for name in names:
        if name.anchor or ".." in name.parts:
            raise CheckpointError(f"{path}: the shard {name} lies outside the index's folder")
    return [path.parent / name for name in names], set(homes)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")


def _open(path: Path) -> Any:
    _require_file(path)
    with path.open("rb") as file:
        start = file.read(32)
    try:
        # With the default, a memory map, all that was ever read would count as this process's memory.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(f"{path} is {_diagnose(start, path.stat().st_size, str(error))}") from error


def _diagnose(start: bytes, size: int, complaint: str) -> str:
    header_bytes = int.from_bytes(start[:8], "little")
    if size < 8:
        return f"truncated: it has {size} bytes"
    if start[8:9] != b"{":
        kinds = (kind for magic, kind in _OTHER_FILES.items() if start.startswith(magic))
        return next(kinds, "not a safetensors file")
    if header_bytes > HEADER_LIMIT_BYTES:
        return f"malformed: it claims a header of {header_bytes} bytes, and the limit is {HEADER_LIMIT_BYTES}"
    if header_bytes > size - 8:
        return f"truncated: its header needs {header_bytes + 8} bytes, and it has {size}"
    if "not fully covered" in complaint:
        return f"truncated or padded: its {size} bytes are not what its header describes. Download it again"
    return f"malformed: {complaint}"
