"""A checkpoint as ordinary tensors and quantized weights."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from kitchen_models._checkpoint.container import Container, TensorInfo
from kitchen_models._checkpoint.descriptors import Layer, key_of, survey
from kitchen_models._errors import CheckpointError, RefusedError
from kitchen_models._formats import QuantizedWeight

_Self = TypeVar("_Self", bound="Checkpoint")


class Checkpoint(Mapping[str, "Tensor | QuantizedWeight"]):
    """A safetensors file, or a set of shards, as a state dict that is read one entry at a time.

    A quantized layer is the single entry `<layer>.weight`, a `QuantizedWeight`; its scales and descriptor
    are not entries. Keys keep their prefix. Raises CheckpointError if the file or any layer cannot be read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._contents = Contents(path)
        try:
            self._contents.require_readable()
        except CheckpointError:
            self.close()
            raise

    @property
    def metadata(self) -> dict[str, str]:
        """The header's metadata, without its descriptions of layers."""
        return dict(self._contents.container.metadata)

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape of an entry, without reading it."""
        return self._contents.entries[key].shape

    def __getitem__(self, key: str) -> Tensor | QuantizedWeight:
        return self._contents.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._contents.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.entries)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def close(self) -> None:
        self._contents.container.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def files_behind(state: object) -> list[Path]:
    """Those that a writer of this state dict must leave alone."""
    return state._contents.container.belongings() if isinstance(state, Checkpoint) else []


class Contents:
    """What a checkpoint holds, with the layers that cannot be read set aside in `refused`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.container = container = Container(path)
        try:
            found = survey(container.tensors, container.read, container.quantization_headers)
        except CheckpointError as error:
            container.close()
            raise CheckpointError(f"{container.path}: {error}") from None
        self.refused = found.refused
        weights = {key_of(name, "weight"): layer for name, layer in found.layers.items()}
        self.entries: dict[str, TensorInfo | Layer] = {
            key: weights.get(key, info)
            for key, info in container.tensors.items()
            if key in weights or key not in found.consumed
        }

    def require_readable(self) -> None:
        if self.refused:
            name, cause = next(iter(self.refused.items()))
            others = len(self.refused) - 1
            more = f" (and {others} more: see `kitchen inspect`)" if others else ""
            raise CheckpointError(f"{self.container.path}: cannot read layer {name}: {cause}{more}")

    def read(self, key: str) -> Tensor | QuantizedWeight:
        return self._entry(self.entries[key], self.container.read(key))

    def outline(self, key: str) -> Tensor | QuantizedWeight:
        """The entry on the meta device. Only its scales are read."""
        entry, stored = self.entries[key], self.container.tensors[key]
        return self._entry(entry, torch.empty(stored.shape, dtype=stored.dtype, device="meta"))

    def _entry(self, entry: TensorInfo | Layer, tensor: Tensor) -> Tensor | QuantizedWeight:
        return tensor if isinstance(entry, TensorInfo) else _assemble(entry, tensor, self.container.read)

    def __enter__(self) -> "Contents":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.container.close()


def split_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor | QuantizedWeight]:
    """What `Checkpoint` would give for a file that held these tensors."""
    infos = {key: TensorInfo(tensor.dtype, tuple(tensor.shape)) for key, tensor in state.items()}
    found = survey(infos, state.__getitem__, ())
    for name, cause in found.refused.items():
        raise CheckpointError(f"cannot read layer {name}: {cause}")
    entries: dict[str, Tensor | QuantizedWeight] = {k: v for k, v in state.items() if k not in found.consumed}
    for name, layer in found.layers.items():
        key = key_of(name, "weight")
        entries[key] = _assemble(layer, state[key], state.__getitem__)
    return entries


def _assemble(layer: Layer, codes: Tensor, read: Callable[[str], Tensor]) -> QuantizedWeight:
    tensors = {name: codes if name == "weight" else read(key) for name, key in layer.keys.items()}
    try:
        weight = layer.format.read(tensors, layer.fields)
    except RefusedError as cause:
        raise CheckpointError(layer.keys["weight"].removesuffix("weight") + str(cause)) from None
    # Legacy writers store one for every layer, and ComfyUI drops those that say nothing.
    if layer.keys.get("input_scale", "").endswith("scale_input") and weight.options.get("uncalibrated"):
        weight = replace(weight, input_scale=None, options={})
    return replace(weight, full_precision=layer.full_precision)
