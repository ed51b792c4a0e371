"""Finds NaNs and overflows without a copy of the tensor, and walks a tensor in runs of rows."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kitchen_models._formats.weight import QuantizedWeight, format_of

# A rotation's sums of anything larger could overflow fp32.
QUANTIZABLE = 1e36
# Few enough that the temporaries stay in the processor's cache.
_ELEMENTS_AT_ONCE = 1 << 18


def extremes(tensor: Tensor) -> list[float]:
    """A few of the values: the least, the greatest, and a NaN if there is one."""
    if not tensor.is_floating_point() or not tensor.numel():
        return []
    if tensor.itemsize > 1:
        return torch.stack(tensor.detach().aminmax()).tolist()
    # torch cannot reduce FP8, but its bytes are ordered by sign and magnitude, with the NaNs at the ends.
    signed, unsigned = tensor.view(torch.int8).aminmax(), tensor.view(torch.uint8).max()
    return torch.stack([*signed, unsigned.view(torch.int8)]).view(tensor.dtype).float().tolist()


def limit_of(dtype: torch.dtype) -> float:
    """Values from here on overflow as they are rounded to it."""
    info = torch.finfo(dtype)
    return info.max * (1 + info.eps / 4)


def fault(value: Tensor | QuantizedWeight, limit: float = math.inf, *, is_buffer: bool = False) -> str | None:
    """What the value holds that it should not. A buffer may be a mask, so only its finite top counts."""
    if isinstance(value, QuantizedWeight):
        if found := fault(value.codes):
            return found
        if 0 in value.shape or format_of(value).bound(value) < min(limit, QUANTIZABLE):
            return None
        value = value.dequantize()
    numbers = extremes(value)
    if any(map(math.isnan, numbers)):
        return "a NaN"
    if is_buffer:
        numbers = [number for number in numbers if 0 < number < math.inf]
    largest = max(numbers, key=abs, default=0.0)
    if abs(largest) >= limit:
        return "an infinity" if math.isinf(largest) else f"{largest:.6g}"
    return None


def row_runs(shape: Sequence[int]) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))
