"""Random weights in each low-bit format, for checks and benchmarks."""

import torch
from torch import Tensor

from kitchen_core._ops.quant.packing import E4M3, GGUF_TYPES, LEVELS, PACKINGS, Packed, swizzled_shape


def random_packed(
    generator: torch.Generator | None, packing: str, rows: int, depth: int, group: int = 0
) -> Packed:
    """Every scale is finite, and below 1."""

    def random_bytes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32)

    elements, size = PACKINGS[packing]
    data = random_bytes(0, 256, rows, depth // elements * size)
    weight = Packed(data, packing)
    if packing in LEVELS:
        group, bits = group or 16, LEVELS[packing]
        steps = uniform(rows, depth // group) * (140 if bits < 5 else 280 >> bits)
        codebook = (2 * uniform(1 << bits) - 1).sort().values if bits < 5 else None
        return Packed(data.view(torch.int8), packing, steps.to(E4M3), codebook, group)
    if packing == "mxfp8":
        data.masked_fill_(data & 127 == 127, 0)
        return Packed(data.view(E4M3), packing, random_bytes(112, 120, *swizzled_shape(weight)))
    if packing.startswith("nvfp4"):
        return Packed(
            data, packing, random_bytes(64, 127, *swizzled_shape(weight)).view(E4M3), uniform() / 2688
        )
    if packing == "int4":
        return Packed(data.view(torch.int8), packing)
    if packing.islower():
        group = group or 64
        scales, zeros = (uniform(2, depth // group, rows) / 8).bfloat16()
        return Packed(data.view(torch.int8), packing, scales, zeros if packing == "awq" else None, group)
    for at in next(block.halves for block in GGUF_TYPES.values() if block.name == packing):
        # Of the high byte, this keeps the sign and a small exponent.
        data.view(-1, size)[:, at + 1] &= 0x8F
        data.view(-1, size)[:, at + 1] |= 0x10
    return weight
