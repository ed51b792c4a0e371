"""Codes of a few bits, packed into bytes with the first lowest; and the swizzled order of block scales."""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.rounding import round_up
from kitchen_core._engine.functions import public
from kitchen_core._ops.quant.packing import BYTES

# The widths of a code's planes, low bits first, by its bits.
_PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def unpack(data: Tensor, bits: int, span: int = 1) -> Tensor:
    """uint8 (..., bytes) to its fields. Those of `span` neighbouring bytes take turns."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    spans = data.unflatten(-1, (data.shape[-1] // span, 1, span))
    return (spans >> shifts[:, None] & (1 << bits) - 1).flatten(-3)


def pack(codes: Tensor, bits: int) -> Tensor:
    """The low bits of each uint8."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    fields = (codes & (1 << bits) - 1).unflatten(-1, (codes.shape[-1] * bits // 8, 8 // bits))
    return (fields << shifts).sum(-1, dtype=torch.uint8)


def unpack_planes(data: Tensor, bits: int) -> Tensor:
    widths = _PLANES[bits]
    planes = data.split([data.shape[1] * width // bits for width in widths], 1)
    low = unpack(planes[0], widths[0])
    return low if len(widths) == 1 else low | unpack(planes[1], widths[1]) << widths[0]


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    widths = _PLANES[bits]
    return torch.cat([pack(codes >> widths[0] * index, width) for index, width in enumerate(widths)], 1)


def signed(nibbles: Tensor) -> Tensor:
    return (nibbles ^ 8).to(torch.int8) - 8


@public(None)
def swap_nibbles(packed: Tensor) -> Tensor:
    """Exchange the halves of each byte."""
    checks.tensor("swap_nibbles", "packed", packed, BYTES)
    return packed << 4 | packed >> 4 & 15


def _as_integers(name: str, argument: str, matrix: Tensor) -> Tensor:
    """Few of torch's ops take the FP8 types."""
    if not isinstance(matrix, Tensor):
        checks.refuse(name, argument, f"of type {type(matrix).__name__}", "a tensor")
    return matrix.view(torch.uint8) if matrix.dtype.itemsize == 1 else matrix


@public(None)
def to_blocked(input_matrix: Tensor, flatten: bool = True) -> Tensor:
    """Swizzle a matrix of block scales, padded with zeros to multiples of (128, 4)."""
    plain = _as_integers("to_blocked", "input_matrix", input_matrix)
    checks.tensor("to_blocked", "input_matrix", plain, (plain.dtype,), ndim=2)
    rows, columns = round_up(plain.shape[0], 128), round_up(plain.shape[1], 4)
    padded = functional.pad(plain, (0, columns - plain.shape[1], 0, rows - plain.shape[0]))
    blocked = padded.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3)
    return blocked.reshape((rows * columns,) if flatten else (rows, columns)).view(input_matrix.dtype)


@public(None)
def from_blocked(blocked_matrix: Tensor, num_rows: int, num_cols: int) -> Tensor:
    """Undo `to_blocked`."""
    blocked = _as_integers("from_blocked", "blocked_matrix", blocked_matrix)
    num_rows, num_cols = checks.plain((num_rows, num_cols))
    for argument, count in (("num_rows", num_rows), ("num_cols", num_cols)):
        if not isinstance(count, (int, torch.SymInt)) or count < 0:
            checks.refuse("from_blocked", argument, repr(count), "an integer of at least 0")
    rows, columns = round_up(num_rows, 128), round_up(num_cols, 4)
    if blocked.numel() != rows * columns:
        allowed = f"of {rows} x {columns} elements"
        checks.refuse("from_blocked", "blocked_matrix", f"of shape {tuple(blocked.shape)}", allowed)
    plain = blocked.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
    return plain[:num_rows, :num_cols].view(blocked_matrix.dtype)
