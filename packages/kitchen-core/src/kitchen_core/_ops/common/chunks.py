"""Keeps the references' temporaries small at video length."""

from collections.abc import Iterator

from torch import Tensor

_CHUNK_ELEMENTS = 1 << 24


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Slices of range(count), each about 2^24 elements' worth, and never less than one item."""
    step = max(1, _CHUNK_ELEMENTS // max(1, elements_each))
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def flat_chunks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Matching pieces of equally large tensors, flattened. Contiguous tensors give views."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    for part in chunks(flat[0].numel(), 1):
        yield [tensor[part] for tensor in flat]
