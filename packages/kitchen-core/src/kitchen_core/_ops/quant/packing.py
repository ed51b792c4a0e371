"""A weight in any of the low-bit formats, as the ops that decode it take it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import DTYPE_CODES, FLOATS
from kitchen_core._base.rounding import ceil_div, round_up


class BlockType(NamedTuple):
    name: str
    elements: int
    size: int
    # The bytes at which it has fp16 numbers.
    halves: tuple[int, ...] = (0,)


# By GGUF's id.
GGUF_TYPES = {
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20, (0, 2)),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24, (0, 2)),
    8: BlockType("Q8_0", 32, 34),
    10: BlockType("Q2_K", 256, 84, (80, 82)),
    11: BlockType("Q3_K", 256, 110, (108,)),
    12: BlockType("Q4_K", 256, 144, (0, 2)),
    13: BlockType("Q5_K", 256, 176, (0, 2)),
    14: BlockType("Q6_K", 256, 210, (208,)),
    20: BlockType("IQ4_NL", 32, 18),
    23: BlockType("IQ4_XS", 256, 136),
}
# The bits of a code.
LEVELS = {"w3a8": 3, "w4a8": 4, "w5a8": 5, "w6a8": 6}
# In the order of kitchen::Packing, each with the elements and the bytes of its least unit.
PACKINGS = {
    **{block.name: (block.elements, block.size) for block in GGUF_TYPES.values()},
    "nvfp4": (16, 8),
    "nvfp4_low_first": (16, 8),
    "mxfp8": (32, 32),
    "awq": (2, 1),
    "svdquant": (64, 32),
    "svdquant_unsigned": (64, 32),
    "int4": (2, 1),
    "w3a8": (64, 24),
    "w4a8": (16, 8),
    "w5a8": (64, 40),
    "w6a8": (32, 24),
}
_CODES = {name: code for code, name in enumerate(PACKINGS)}
_SWIZZLED = ("nvfp4", "nvfp4_low_first", "mxfp8")
# Their scales are (K / group, N).
_TRANSPOSED = ("awq", "svdquant", "svdquant_unsigned")
BYTES = (torch.int8, torch.uint8)
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SCHEMA = "Tensor data, str packing, Tensor? scales, Tensor? extra, int group, Tensor? columns"
# The kernels decode this many columns at a time.
RUN = 16


class Packed(NamedTuple):
    """An (N, K) matrix. docs/ops/low-bit.md has each format's formula."""

    # (N, the bytes of a row).
    data: Tensor
    packing: str
    scales: Tensor | None = None
    # NVFP4's tensor scale, AWQ's zeros, or a codebook.
    extra: Tensor | None = None
    # The columns that share a scale, where the format leaves that open.
    group: int = 0
    # (K,): multiplies each column of a matrix of floats, or in SVDQuant divides it.
    columns: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        elements, size = PACKINGS[self.packing]
        return self.data.shape[0], self.data.shape[1] // size * elements

    @property
    def is_integer(self) -> bool:
        """Whether it decodes to INT8 codes."""
        return _CODES[self.packing] >= _CODES["int4"]

    def part(self, start: int, stop: int) -> "Packed":
        """Views of those rows. `start` is a multiple of 128."""
        scales, extra = self.scales, self.extra
        if scales is not None and self.packing in _SWIZZLED:
            scales = scales.reshape(swizzled_shape(self))[start : round_up(stop, 128)]
        elif scales is not None and self.packing in _TRANSPOSED:
            scales, extra = scales[:, start:stop], None if extra is None else extra[:, start:stop]
        elif scales is not None:
            scales = scales[start:stop]
        return Packed(self.data[start:stop], self.packing, scales, extra, self.group, self.columns)


def swizzled_shape(weight: Packed) -> tuple[int, int]:
    rows, depth = weight.shape
    return round_up(rows, 128), round_up(ceil_div(depth, PACKINGS[weight.packing][0]), 4)


def check_packed(op: str, weight: Packed, names: tuple[str, ...] = ("data", "scales", "extra")) -> None:
    """`names` are the caller's for those three."""
    data, packing, scales, extra, group, columns = weight
    checks.one_of(op, "packing", packing, PACKINGS)
    checks.tensor(op, names[0], data, (E4M3, torch.uint8) if packing == "mxfp8" else BYTES, ndim=2)
    elements, size = PACKINGS[packing]
    if data.shape[1] % size:
        allowed = f"a multiple of {size} bytes wide, which hold {elements} values of {packing}"
        checks.refuse(op, names[0], f"of shape {tuple(data.shape)}", allowed)
    (rows, depth), device = weight.shape, data.device
    if packing in _SWIZZLED:
        _check_swizzled(op, weight, names)
    elif packing in _TRANSPOSED or packing in LEVELS:
        check_group(op, packing, group, depth)
        if packing in LEVELS:
            dtypes = (E4M3, torch.uint8, torch.float32)
            checks.tensor(op, names[1], scales, dtypes, shape=(rows, depth // group), device=device)
            check_codebook(op, names[2], extra, LEVELS[packing], device)
        else:
            checks.tensor(op, names[1], scales, FLOATS, shape=(depth // group, rows), device=device)
            if packing == "awq":
                checks.tensor(op, names[2], extra, FLOATS, shape=(depth // group, rows), device=device)
    if columns is not None:
        checks.tensor(
            op, "columns", columns, () if weight.is_integer else FLOATS, shape=(depth,), device=device
        )


def _check_swizzled(op: str, weight: Packed, names: tuple[str, ...]) -> None:
    scales, device, (rows, columns) = weight.scales, weight.data.device, swizzled_shape(weight)
    dtypes = (E8M0 if weight.packing == "mxfp8" else E4M3, torch.uint8)
    checks.tensor(op, names[1], scales, dtypes, device=device)
    assert scales is not None
    if scales.numel() != rows * columns:
        allowed = f"of {rows} x {columns} elements, swizzled, for a matrix of {weight.shape}"
        checks.refuse(op, names[1], f"of shape {tuple(scales.shape)}", allowed)
    if weight.extra is not None:
        check_scalar(op, names[2], weight.extra, device)


def check_scalar(op: str, argument: str, value: Tensor, device: torch.device) -> None:
    checks.tensor(op, argument, value, FLOATS, device=device)
    if value.numel() != 1:
        checks.refuse(op, argument, f"of shape {tuple(value.shape)}", "of one element")


def check_group(op: str, packing: str, group: int, depth: int) -> None:
    small = (4, 8) if packing == "w4a8" else ()
    unit = 16 if packing in LEVELS else 1
    is_number = isinstance(group, (int, torch.SymInt)) and not isinstance(group, bool) and group > 0
    if not is_number or depth % group or (group % unit and group not in small):
        kinds = f"{'4, 8 or ' if small else ''}a multiple of 16" if unit > 1 else "a positive integer"
        checks.refuse(op, "group_size", repr(group), f"{kinds} that divides K = {depth}")


def check_codebook(op: str, argument: str, codebook: Tensor | None, bits: int, device: torch.device) -> None:
    if codebook is not None and bits > 4:
        checks.refuse(op, argument, "given", f"None at {bits} bits")
    if codebook is not None or bits == 3:
        checks.tensor(op, argument, codebook, FLOATS, shape=(1 << bits,), device=device)


def beyond_kernels(weight: Packed) -> str | None:
    rows, depth = weight.shape
    if depth % RUN or weight.group % RUN:
        return f"the kernel takes rows and groups that are multiples of {RUN}"
    return "the kernel takes fewer than 2^35 values" if rows * depth >= RUN << 31 else None


def aligned(tensor: Tensor) -> Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def for_launcher(weight: Packed) -> tuple[Any, ...]:
    """kitchen/packed/argument.h reads it."""
    data, packing, scales, extra, group, columns = weight
    pitch = 0
    if scales is not None and packing in _TRANSPOSED:
        if extra is not None and (extra.dtype, extra.stride()) != (scales.dtype, scales.stride()):
            scales, extra = scales.float().contiguous(), extra.float().contiguous()
        elif scales.stride(1) != 1:
            scales, extra = scales.contiguous(), None if extra is None else extra.contiguous()
        pitch = scales.stride(0)
    elif scales is not None:
        scales, extra = scales.contiguous(), None if extra is None else extra.float().contiguous()
        pitch = swizzled_shape(weight)[1] if packing in _SWIZZLED else scales.shape[1]
    scale_dtype = DTYPE_CODES.get(E4M3 if scales is None else scales.dtype, DTYPE_CODES[E4M3])
    by_column = (None, 0) if columns is None else (aligned(columns), DTYPE_CODES[columns.dtype])
    return (
        _CODES[packing], aligned(data), *weight.shape, data.shape[1], scales, scale_dtype, pitch, group,
        extra, *by_column,
    )  # fmt: skip
