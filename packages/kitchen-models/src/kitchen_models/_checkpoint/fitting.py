"""Chooses each layer's bits, for the least sum of squared relative errors within a file size."""

import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from kitchen_core._sdk import checks
from kitchen_models._formats import TARGETS, Format, QuantizedWeight, stored_tensors

# All run on the INT8 GEMM, so the choice costs little speed. The smallest is first.
_TARGETS = ("w3a8", "w4a8", "w5a8", "w6a8", "int8-convrot")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SAMPLE_ROWS = 64


class Choice(NamedTuple):
    size: int
    squared_error: float
    # None leaves the layer as it is.
    format: Format | None


def size_of(op: str, fit: int | str) -> int:
    """In bytes."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(fit), re.IGNORECASE | re.ASCII)
    if not found:
        checks.refuse(op, "fit", f"{fit!r:.80}", "a number of bytes, or a size such as '11GiB' or '900MB'")
    number, unit, binary = found.groups()
    return (
        int(float(number) * (1024 if binary else 1000) ** _UNITS[unit.lower()])
        if unit
        else int(float(number))
    )


def _formats_for(shape: tuple[int, ...]) -> list[Format]:
    return [TARGETS[name] for name in _TARGETS if not TARGETS[name].obstacle(shape)]


def smallest(shape: tuple[int, ...]) -> Format:
    return _formats_for(shape)[0]


def _bytes_of(entry: Tensor | QuantizedWeight) -> int:
    return (
        entry.nbytes if isinstance(entry, Tensor) else sum(t.nbytes for t in stored_tensors(entry).values())
    )


def choices(values: Tensor, as_it_is: Tensor | QuantizedWeight) -> list[Choice]:
    """The errors are those of some rows, evenly spread."""
    sample, shape = values[:: max(1, len(values) // _SAMPLE_ROWS)].float(), tuple(values.shape)
    total = float(sample.double().square().sum()) or 1.0
    found = [Choice(_bytes_of(as_it_is), 0.0, None)]
    for format in _formats_for(shape):
        error = (format.quantize(sample).dequantize() - sample).double().square().sum()
        found.append(Choice(_bytes_of(format.outline(shape)), float(error) / total, format))
    return found


def _within(table: Mapping[str, Sequence[Choice]], spare: int) -> dict[str, Choice]:
    """From the smallest of each, take the steps that remove most error for each byte, while they fit."""
    chosen = {key: min(own, key=lambda choice: choice[:2]) for key, own in table.items()}
    steps: list[tuple[float, str, int, int]] = []

    def offer(key: str) -> None:
        now = chosen[key]
        for index, other in enumerate(table[key]):
            if other.squared_error < now.squared_error:
                gain = (other.squared_error - now.squared_error) / max(1, other.size - now.size)
                heapq.heappush(steps, (gain, key, now.size, index))

    for key in table:
        offer(key)
    while steps:
        _, key, start, index = heapq.heappop(steps)
        if chosen[key].size == start and table[key][index].size - start <= spare:
            chosen[key] = table[key][index]
            spare -= chosen[key].size - start
            offer(key)
    return chosen


def choose(
    table: Mapping[str, Sequence[Choice]], file_size: Callable[[dict[str, Format | None]], int], size: int
) -> dict[str, Format | None]:
    """For the layers that change. The header's size depends on the choice, so a few rounds may be needed."""

    def formats(spare: int) -> dict[str, Format | None]:
        return {key: choice.format for key, choice in _within(table, spare).items() if choice.format}

    if file_size({}) <= size:
        return {}
    spare = size - file_size(formats(0))
    while (excess := file_size(chosen := formats(max(spare, 0))) - size) > 0 and spare > 0:
        spare -= max(excess, spare // 1000)
    return chosen
