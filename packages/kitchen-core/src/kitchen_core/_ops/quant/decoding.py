"""The reference decoder of every low-bit format."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base.rounding import ceil_div
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.quant import bit_fields
from kitchen_core._ops.quant.bit_fields import from_blocked, unpack
from kitchen_core._ops.quant.packing import E4M3, LEVELS, PACKINGS, Packed

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def in_parts(weight: Packed) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, with their values: fp32, or INT8 codes."""
    rows, depth = weight.shape
    for bands in chunks(ceil_div(rows, 128), 4 * 128 * depth):
        start, stop = 128 * bands.start, min(128 * bands.stop, rows)
        yield slice(start, stop), decode(weight.part(start, stop))


def decode(weight: Packed) -> Tensor:
    data, packing, scales, extra, group, columns = weight
    data, (rows, depth) = data.view(torch.uint8), weight.shape
    if packing == "int4":
        return bit_fields.signed(unpack(data, 4))
    if scales is None:
        values = _gguf(data.reshape(-1, PACKINGS[packing][1]), packing)
    elif packing in LEVELS:
        codes = bit_fields.unpack_planes(data, LEVELS[packing])
        levels = codes.float() - (1 << LEVELS[packing] - 1) if extra is None else extra.float()[codes.int()]
        steps = (scales if scales.dtype == torch.float32 else scales.view(E4M3)).float()
        return decoded(levels.view(rows, -1, group), steps[..., None]).view(rows, depth).to(torch.int8)
    elif packing == "mxfp8":
        steps = power_of_two(from_blocked(scales.view(torch.uint8), rows, depth // 32))
        values = data.view(E4M3).float().reshape(rows, -1, 32) * steps[..., None]
    elif packing.startswith("nvfp4"):
        codes = unpack(bit_fields.swap_nibbles(data) if packing == "nvfp4" else data, 4)
        steps = from_blocked(scales.view(E4M3), rows, depth // 16).float()
        steps = steps if extra is None else extra.float().reshape(()) * steps
        table = steps.new_tensor([*E2M1, *(-size for size in E2M1)])
        values = table[codes.int()].view(rows, -1, 16) * steps[..., None]
    else:
        codes = unpack(data, 4).view(rows, -1, group)
        levels = bit_fields.signed(codes) if packing == "svdquant" else codes.float() - 8 * (packing == "awq")
        values = levels * scales.T.float()[..., None]
        values = values if extra is None else values + extra.T.float()[..., None]
    values = values.reshape(rows, depth)
    if columns is None:
        return values
    return values / columns.float() if packing == "svdquant" else values * columns.float()


def decoded(levels: Tensor, steps: Tensor) -> Tensor:
    """The INT8 codes that the levels of W3A8 to W6A8 stand for, still as floats."""
    return (levels * steps).round_().clamp_(-127, 127)


def power_of_two(e8m0: Tensor) -> Tensor:
    bits = (e8m0.int() << 23).clamp_min(1 << 22)
    return bits.view(torch.float32).masked_fill(e8m0 == 255, torch.nan)


def _gguf(blocks: Tensor, kind: str) -> Tensor:
    """(blocks, bytes) to (blocks, groups, values)."""
    elements = PACKINGS[kind][0]

    def half(at: int) -> Tensor:
        return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    def fields(at: int, bits: int, span: int, count: int = elements) -> Tensor:
        return unpack(blocks[:, at : at + count * bits // 8], bits, span).short()

    def scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
        values = codes.view(*scales.shape, -1) * scales[..., None]
        return values if offsets is None else values + offsets[..., None]

    def non_linear(codes: Tensor) -> Tensor:
        return codes.new_tensor(_NON_LINEAR)[codes.int()]

    match kind:
        case "Q4_0":
            return scaled(fields(2, 4, 16) - 8, half(0))
        case "Q4_1":
            return scaled(fields(4, 4, 16), half(0), half(2))
        case "Q5_0":
            return scaled(fields(6, 4, 16) + 16 * fields(2, 1, 1) - 16, half(0))
        case "Q5_1":
            return scaled(fields(8, 4, 16) + 16 * fields(4, 1, 1), half(0), half(2))
        case "Q8_0":
            return scaled(blocks[:, 2:].view(torch.int8), half(0))
        case "Q2_K":
            return scaled(
                fields(16, 2, 32), half(80) * (blocks[:, :16] & 15), -half(82) * (blocks[:, :16] >> 4)
            )
        case "Q3_K":
            scales = half(108) * (fields(96, 4, 8, 16) + 16 * fields(104, 2, 4, 16) - 32)
            return scaled(fields(32, 2, 32) + 4 * fields(0, 1, 32) - 4, scales)
        case "Q4_K" | "Q5_K":
            codes = fields(16, 4, 32) if kind == "Q4_K" else fields(48, 4, 32) + 16 * fields(16, 1, 32)
            scales, minima, shared = blocks[:, 4:16].split(4, 1)
            scales = torch.cat((scales & 63, shared & 15 | scales >> 6 << 4), 1)
            minima = torch.cat((minima & 63, shared >> 4 | minima >> 6 << 4), 1)
            return scaled(codes, half(0) * scales, -half(2) * minima)
        case "Q6_K":
            scales = half(208) * blocks[:, 192:208].view(torch.int8)
            return scaled(fields(0, 4, 64) + 16 * fields(128, 2, 32) - 32, scales)
        case "IQ4_NL":
            return scaled(non_linear(fields(2, 4, 16)), half(0))
        case _:
            scales = half(0) * (fields(4, 4, 1, 8) + 16 * fields(2, 2, 1, 8) - 32)
            return scaled(non_linear(fields(8, 4, 16)), scales)
