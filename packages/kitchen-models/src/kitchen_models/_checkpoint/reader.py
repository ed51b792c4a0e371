"""A checkpoint as ordinary tensors and quantized weights."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from kitchen_models._checkpoint.container import Container, TensorInfo
from kitchen_models._checkpoint.descriptors import Layer, key_of, survey
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.weight import QuantizedWeight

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
        entry, tensor = self.entries[key], self.container.read(key)
        return tensor if isinstance(entry, TensorInfo) else _assemble(entry, tensor, self.container.read)

    def outline(self, key: str) -> Tensor | QuantizedWeight:
        """The entry on the meta device. Only its scales are read."""
        entry = self.entries[key]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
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
    scale = read(layer.scale_key).to(torch.float32).reshape((-1, 1) if layer.per_row else ())
    if not scale.isfinite().all():
        raise CheckpointError(f"{layer.scale_key} holds a NaN or an infinity")
    input_scale = None
    if layer.input_scale_key:
        input_scale = read(layer.input_scale_key).to(torch.float32).reshape(())
        if not (input_scale.isfinite() and input_scale > 0):
            raise CheckpointError(f"{layer.input_scale_key} is {input_scale}; it must be positive and finite")
        # Legacy writers store 1 where they measured nothing.
        if layer.input_scale_key.endswith("scale_input") and input_scale == 1:
            input_scale = None
    return QuantizedWeight(codes, scale, layer.group_size, input_scale, layer.full_precision)
