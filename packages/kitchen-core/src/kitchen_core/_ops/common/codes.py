"""The arithmetic that all INT8 references share. The kernels repeat it operation for operation."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._ops.common.chunks import chunks

SCALE_FLOOR = 1e-30
_WORD = 0xFFFFFFFF


def check_rows(op: str, argument: str, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    checks.tensor(op, argument, value, dtypes)
    if value.ndim == 0:
        checks.refuse(op, argument, "0-dimensional", "at least 1-dimensional")


def check_group_size(op: str, argument: str, size: int, width: int, smallest: int = 4) -> None:
    power = smallest
    while isinstance(size, (int, torch.SymInt)) and power < size:
        power *= 4
    if power != size or isinstance(size, (float, bool)) or width % power:
        checks.refuse(op, argument, repr(size), f"a power of 4 (4, 16, 64, 256...) that divides K = {width}")


def check_dtype_code(op: str, code: int) -> None:
    if not isinstance(code, int) or not 0 <= code <= 2:
        checks.refuse(op, "output_dtype_code", repr(code), "0 (fp32), 1 (fp16) or 2 (bf16)")


def seed_of(op: str, stochastic_rounding: int | None) -> int:
    """The seed as a 63-bit number, or 0 for rounding to nearest."""
    if stochastic_rounding is None:
        return 0
    stochastic_rounding = checks.plain(stochastic_rounding)
    if not isinstance(stochastic_rounding, int):
        checks.refuse(op, "stochastic_rounding", repr(stochastic_rounding), "an integer seed or None")
    return (stochastic_rounding - 1) % (2**63 - 1) + 1 if stochastic_rounding > 0 else 0


def row_outputs(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    *leading, _ = x.shape
    device = x.device
    return (
        torch.empty(*leading, width, dtype=torch.int8, device=device),
        torch.empty(*leading, 1, dtype=torch.float32, device=device),
    )


def row_chunks(*tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """The first row's index, and those rows of each tensor as a matrix. Contiguous tensors give views."""
    count = math.prod(tensors[0].shape[:-1])
    matrices = [tensor.reshape(count, tensor.shape[-1]) for tensor in tensors]
    for rows in chunks(count, 4 * tensors[0].shape[-1]):
        yield rows.start, [matrix[rows] for matrix in matrices]


def rotate(rows: Tensor, group_size: int) -> Tensor:
    """Multiply each group of an fp32 matrix by the regular Hadamard matrix, one radix-4 stage at a time."""
    shape, stride = rows.shape, 1
    while stride < group_size:
        quads = rows.reshape(rows.numel() // (4 * stride), 4, stride)
        a, b, c, d = quads.split(1, dim=1)
        rows = ((a + b) + (c + d)) * 0.5 - quads.flip(1)
        stride *= 4
    return rows.reshape(shape)


def finite_or_nan(values: Tensor) -> Tensor:
    return values.where(values.isfinite(), math.nan)


def scale_for(largest: Tensor) -> Tensor:
    # On a GPU, torch would turn a division by a number into a product with its reciprocal.
    return finite_or_nan((largest / torch.full_like(largest, 127)).clamp_min(SCALE_FLOOR))


def _mix(words: Tensor) -> Tensor:
    words = words & _WORD
    words = ((words ^ words >> 16) * 0x21F0AAAD) & _WORD
    words = ((words ^ words >> 15) * 0x735A2D97) & _WORD
    return words ^ words >> 15


def noise(seed: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Uniform in (0, 1), from a hash of int64 coordinates. Its 17 bits add to any code without rounding."""
    key = _mix(_mix(torch.full_like(rows, seed >> 32)) + (seed & _WORD))
    words = _mix(_mix(key + rows) + columns * 0x61C88647)
    return ((words >> 16).float() + 0.5) * 2.0**-16


def dither(values: Tensor, seed: int, first_row: int) -> Tensor | None:
    """The noise for those rows of a matrix. None without a seed."""
    if not seed:
        return None
    rows = torch.arange(first_row, first_row + len(values), device=values.device)
    return noise(seed, rows[:, None], torch.arange(values.shape[1], device=values.device))


def encode(values: Tensor, scale: Tensor, dither: Tensor | None) -> Tensor:
    """The codes of fp32 values, still as floats. Where a value or 1 / scale is not finite they are 0."""
    inverse = scale.reciprocal().nan_to_num(0, 0, 0)
    steps = values.nan_to_num(0, 0, 0) * inverse
    return (steps.round_() if dither is None else steps.add_(dither).floor_()).clamp_(-127, 127)


def quantize_rows(codes: Tensor, scales: Tensor, values: Tensor, seed: int = 0, first_row: int = 0) -> None:
    if values.shape[1] == 0:
        scales.fill_(SCALE_FLOOR)
        return
    scales.copy_(scale_for(values.abs().amax(-1, keepdim=True)))
    codes.copy_(encode(values, scales, dither(values, seed, first_row)))
