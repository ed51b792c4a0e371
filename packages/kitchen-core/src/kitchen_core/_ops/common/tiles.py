"""INT8 matrices stored in contiguous tiles, which a GEMM reads in whole lines and from every slice of L2.

The tensor keeps its shape. Its rows go in groups of 256, of which the last may be short, and each group is
stored 64 columns at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base.torch_private import assume_constant_result
from kitchen_core._machine import platform

ROWS, DEPTH = 256, 64


def _pairs(plain: Tensor, tiled: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the two that match element for element."""
    depth = plain.shape[-1]
    plain, tiled = plain.reshape(-1, depth), tiled.reshape(-1, depth)
    whole = len(plain) // ROWS * ROWS
    for rows, height in ((slice(whole), ROWS), (slice(whole, None), len(plain) - whole)):
        if plain[rows].numel():
            by_rows = plain[rows].reshape(-1, height, depth // DEPTH, DEPTH)
            yield by_rows.transpose(1, 2), tiled[rows].reshape(-1, depth // DEPTH, height, DEPTH)


def tiled(plain: Tensor) -> Tensor:
    out = plain.new_empty(plain.shape)
    for source, target in _pairs(plain, out) if plain.numel() else ():
        target.copy_(source)
    return out


def untiled(codes: Tensor) -> Tensor:
    out = codes.new_empty(codes.shape)
    for target, source in _pairs(out, codes) if codes.numel() else ():
        target.copy_(source)
    return out


def suit(x: Tensor, depth: int) -> bool:
    """Whether x's codes should be tiled. Batch items that may get gates of their own must be whole tiles."""
    if not _is_radeon(x.device) or depth % DEPTH or not depth:
        return False
    return x.ndim < 3 or x.shape[0] == 1 or x.shape[1:-1].numel() % ROWS == 0


@assume_constant_result
def _is_radeon(place: torch.device) -> bool:
    device = platform.current.device_at(place)
    return device is not None and device.backend == "hip"
