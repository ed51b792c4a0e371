"""Reads a GGUF file, and shows it as a safetensors file of the same model would look.

A weight in blocks is its bytes, with a descriptor beside it. Any other tensor in blocks is read as fp32.
No count in the header is trusted further than the file's own size.
"""

import ctypes
import json
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import GGUF_TYPES
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import CheckpointError

MAGIC = b"GGUF"
HEADER_LIMIT_BYTES = 100_000_000
_RANK_LIMIT = 8
_DTYPES = {
    0: torch.float32, 1: torch.float16, 30: torch.bfloat16, 28: torch.float64,
    24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64,
}  # fmt: skip
# By the type of a metadata value, as `struct` spells it.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_BLOCK_NAMES = ", ".join(block.name for block in GGUF_TYPES.values())
# ComfyUI-GGUF flattens some tensors to rows of 256.
_TRUE_SHAPE = "comfy.gguf.orig_shape."


class _Stored(NamedTuple):
    ggml_type: int
    shape: tuple[int, ...]
    offset: int
    size: int


class _Header:
    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.file, self.size, self.at = path, file, path.stat().st_size, 0
        self.subject = "the header"

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.path} is a GGUF file in which {self.subject:.200} {cause}")

    def require(self, count: int) -> None:
        if self.at + count > self.size:
            self.refuse(
                f"needs {self.at + count} bytes or more, and the file has {self.size}: it is truncated"
            )
        if self.at + count > HEADER_LIMIT_BYTES:
            self.refuse(f"takes the header past its limit of {HEADER_LIMIT_BYTES} bytes")

    def take(self, count: int) -> bytes:
        self.require(count)
        self.at += count
        return self.file.read(count)

    def numbers(self, kinds: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{kinds}", self.take(struct.calcsize(f"<{kinds}")))

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        """Of an array, only one of a few numbers is kept."""
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > _RANK_LIMIT:
            self.refuse(f"has a value of type {kind}, which GGUF lacks, or arrays nested too deep")
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS:
            if count <= _RANK_LIMIT:
                return self.numbers(f"{count}{_NUMBERS[kind]}")
            self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
            return None
        self.require(8 * count)
        for _ in range(count):
            self.value(kind, depth + 1)
        return None

    def tensor(self, values: dict[str, Any]) -> tuple[str, _Stored]:
        self.subject = name = self.text()
        (rank,) = self.numbers("I")
        if rank > _RANK_LIMIT:
            self.refuse(f"has {rank} dimensions; the limit is {_RANK_LIMIT}")
        *extents, kind, offset = self.numbers(f"{rank}QIQ")
        shape, count = tuple(reversed(extents)), math.prod(extents)
        if kind in _DTYPES:
            size = count * _DTYPES[kind].itemsize
        elif kind not in GGUF_TYPES:
            self.refuse(f"is of GGUF type {kind}; Kitchen reads floats and {_BLOCK_NAMES}")
        elif not count or not shape or shape[-1] % GGUF_TYPES[kind].elements:
            self.refuse(f"has shape {shape}, whose rows are not whole blocks of {GGUF_TYPES[kind].name}")
        else:
            size = count // GGUF_TYPES[kind].elements * GGUF_TYPES[kind].size
        shape = values.get(_TRUE_SHAPE + name, shape)
        is_shape = isinstance(shape, tuple) and all(type(extent) is int and extent >= 0 for extent in shape)
        if not is_shape or math.prod(shape) != count:
            self.refuse(f"has {count} values, and its {_TRUE_SHAPE[:-1]} is {shape!r:.80}")
        return name, _Stored(kind, shape, offset, size)

    def read(self) -> tuple[dict[str, Any], dict[str, _Stored]]:
        """The metadata, and the tensors with their offsets in the file."""
        _, version, tensor_count, value_count = self.numbers("4sIQQ")
        if version not in (2, 3):
            self.refuse(f"has version {version}; Kitchen reads 2 and 3, little-endian")
        self.require(24 * tensor_count + 13 * value_count)
        values = {self.text(): self.value(*self.numbers("I")) for _ in range(value_count)}
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            self.refuse(f"has general.alignment {alignment!r:.40}; it must be a positive integer")
        listed = sorted((self.tensor(values) for _ in range(tensor_count)), key=lambda entry: entry[1][2:])
        start, tensors, end = self.at + -self.at % alignment, {}, 0
        for self.subject, stored in listed:
            if self.subject in tensors or stored.offset < end:
                self.refuse("is listed twice, or overlaps another tensor")
            end = stored.offset + stored.size
            if stored.size and start + end > self.size:
                self.refuse(f"ends at byte {start + end}, and the file has {self.size}: it is truncated")
            tensors[self.subject] = stored._replace(offset=start + stored.offset)
        return values, tensors


class File:
    """With the methods of safetensors' handle that `Container` calls."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        self.tensors: dict[str, TensorInfo] = {}
        self._descriptors: dict[str, bytes] = {}
        try:
            values, self._stored = _Header(path, self._file).read()
            for name, stored in self._stored.items():
                self._add(name, stored)
        except BaseException:
            self._file.close()
            raise
        self._metadata = {name: value for name, value in values.items() if isinstance(value, str)}
        count = values.get("split.count")
        # How many files its model was split into.
        self.shards = count if type(count) is int else 1

    def _add(self, name: str, stored: _Stored) -> None:
        shape, block = stored.shape, GGUF_TYPES.get(stored.ggml_type)
        if block is None or len(shape) < 2 or not f".{name}".endswith(".weight"):
            self.tensors[name] = TensorInfo(_DTYPES.get(stored.ggml_type, torch.float32), shape)
            return
        # Where its blocks straddle its rows, the bytes have a row for each block.
        rows = shape[0] if math.prod(shape[1:]) % block.elements == 0 else stored.size // block.size
        key = f"{name.removesuffix('weight')}comfy_quant"
        if key in self._stored:
            raise CheckpointError(
                f"{self._path}: {name:.200} is in {block.name}, and has a descriptor as well"
            )
        self._descriptors[key] = json.dumps(
            {"format": "gguf", "ggml_type": stored.ggml_type, "shape": shape}
        ).encode()
        self.tensors[name] = TensorInfo(torch.uint8, (rows, stored.size // rows))
        self.tensors[key] = TensorInfo(torch.uint8, (len(self._descriptors[key]),))

    def metadata(self) -> dict[str, str]:
        return self._metadata

    def keys(self) -> list[str]:
        return list(self.tensors)

    def get_tensor(self, key: str) -> Tensor:
        info = self.tensors[key]
        if key in self._descriptors:
            return torch.tensor(list(self._descriptors[key]), dtype=torch.uint8)
        stored = self._stored[key]
        if not stored.size:
            return torch.empty(info.shape, dtype=info.dtype)
        raw = torch.empty(stored.size, dtype=torch.uint8)
        self._file.seek(stored.offset)
        if self._file.readinto((ctypes.c_char * stored.size).from_address(raw.data_ptr())) != stored.size:
            raise CheckpointError(f"{self._path}: {key:.200} was cut short after the file was opened")
        if stored.ggml_type in GGUF_TYPES and info.dtype != torch.uint8:
            raw = ck.dequantize_gguf(
                raw.view(-1, GGUF_TYPES[stored.ggml_type].size), stored.ggml_type, info.dtype
            )
        return raw.view(info.dtype).view(info.shape)

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._file.close()
