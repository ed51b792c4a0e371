"""Chooses each layer's bits, for the least sum of squared relative errors within a file size."""

import re
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from kitchen_core._sdk import checks
from kitchen_models._allocation import Option, allocate
from kitchen_models._formats import TARGETS, Format, QuantizedWeight, stored_tensors

# All run on the INT8 GEMM, so the choice costs little speed. The smallest is first.
_TARGETS = ("w3a8", "w4a8", "w5a8", "w6a8", "int8-convrot")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SAMPLE_ROWS = 64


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


def choices(values: Tensor, as_it_is: Tensor | QuantizedWeight) -> list[Option]:
    """Each with its bytes and its format, or None to leave it. The errors are those of some rows."""
    sample, shape = values[:: max(1, len(values) // _SAMPLE_ROWS)].float(), tuple(values.shape)
    total = float(sample.double().square().sum()) or 1.0
    found = [Option(_bytes_of(as_it_is), 0.0, None)]
    for format in _formats_for(shape):
        error = (format.quantize(sample).dequantize() - sample).double().square().sum()
        found.append(Option(_bytes_of(format.outline(shape)), float(error) / total, format))
    return found


def choose(
    table: Mapping[str, Sequence[Option]], file_size: Callable[[dict[str, Format | None]], int], size: int
) -> dict[str, Format | None]:
    """For the layers that change. The header's size depends on the choice, so a few rounds may be needed."""

    def formats(spare: int) -> dict[str, Format | None]:
        return {key: choice.value for key, choice in allocate(table, spare).items() if choice.value}

    spare = size - file_size(formats(0))
    while (excess := file_size(chosen := formats(max(spare, 0))) - size) > 0 and spare > 0:
        spare -= max(excess, spare // 1000)
    return chosen
