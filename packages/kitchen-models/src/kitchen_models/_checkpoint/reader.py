"""A checkpoint as ordinary tensors and quantized weights."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kitchen_models._checkpoint.container import Container
from kitchen_models._checkpoint.descriptors import Layer, key_of, split_key, survey
from kitchen_models._checkpoint.tensor_info import TensorInfo
from kitchen_models._errors import CheckpointError, RefusedError
from kitchen_models._formats import QuantizedWeight, fitted, format_of

_Self = TypeVar("_Self", bound="Checkpoint")


class Checkpoint(Mapping[str, "Tensor | QuantizedWeight"]):
    """A safetensors or GGUF file, or a set of shards, as a state dict that is read one entry at a time.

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


def as_shaped(
    checkpoint: Checkpoint, entry: Tensor | QuantizedWeight, shape: Sequence[int]
) -> Tensor | QuantizedWeight:
    """In the model's shape, if the file only pads that, or is GGUF and has lost its leading axes of 1."""
    lost = len(shape) - len(entry.shape)
    if (
        checkpoint._contents.container.is_gguf
        and lost > 0
        and (1,) * lost + tuple(entry.shape) == tuple(shape)
    ):
        return (
            entry.reshape(shape) if isinstance(entry, Tensor) else replace(entry, logical_shape=tuple(shape))
        )
    return entry if isinstance(entry, Tensor) else fitted(entry, shape)


def shape_for(checkpoint: Checkpoint, key: str, shape: Sequence[int]) -> tuple[int, ...]:
    """That of `as_shaped`, without reading the entry."""
    own = checkpoint.shape(key)
    return (
        own
        if own == tuple(shape)
        else tuple(as_shaped(checkpoint, checkpoint._contents.outline(key), shape).shape)
    )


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
        entry = self._entry(self.entries[key], self.container.read(key))
        name, part = split_key(key)
        layer = self.entries.get(key_of(name, "weight")) if part == "bias" else None
        if isinstance(layer, Layer) and layer.format.bias_is_shifted(layer.fields):
            return _unshifted(entry, self.read(key_of(name, "weight")))
        return entry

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
        if layer.format.bias_is_shifted(layer.fields):
            entries[key_of(name, "bias")] = _unshifted(state[key_of(name, "bias")], entries[key])
    return entries


def _unshifted(bias: Any, weight: Any) -> Tensor:
    """Once read, every layer is x W^T + bias, and so can be dequantized, converted or given an adapter."""
    return (bias + format_of(weight).bias_shift(weight)).to(bias.dtype)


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
