"""Keeps the references' temporaries small at video length."""

from collections.abc import Iterator

_CHUNK_ELEMENTS = 1 << 24


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Slices of range(count), each about 2^24 elements' worth, and never less than one item."""
    step = max(1, _CHUNK_ELEMENTS // max(1, elements_each))
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))
