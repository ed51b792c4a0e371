"""The residual block of image models: twice a GroupNorm, a SiLU and a convolution."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from kitchen_models._diffusers import convolution, norms
from kitchen_models._diffusers.override import Change


def fits(block: Any) -> bool:
    return type(block.nonlinearity) is nn.SiLU and type(block.norm1) is type(block.norm2) is nn.GroupNorm


def plan_parts(block: Any, int8: bool, contiguous: bool) -> Iterator[Change]:
    for norm in (block.norm1, block.norm2):
        yield Change(norm, norms.group_norm, note=norms.SILU_NOTE)
    yield from convolution.plan(block.conv1, int8=int8)
    yield from convolution.plan(block.conv2, int8=int8, contiguous=contiguous)
    yield from convolution.plan(block.conv_shortcut, contiguous=contiguous)


def is_intact(block: Any) -> bool:
    return norms.takes_terms(block.norm1) and norms.takes_terms(block.norm2)


def forward(
    block: Any,
    x: Tensor,
    int8: bool,
    item_bias: Tensor | None = None,
    modulation: tuple[Tensor, ...] | None = None,
) -> Tensor:
    """The first convolution adds `item_bias` and the second the shortcut. No tensor outlives its use."""
    first = {"int8": True} if int8 and convolution.takes_int8(block.conv1, x) else {}
    h = convolution.convolve(block.conv1, block.norm1(x, silu=True, **first), item_bias=item_bias, **first)
    second = {"int8": True} if int8 and convolution.takes_int8(block.conv2, h) else {}
    dtype = h.dtype
    h = block.norm2(h, silu=True, modulation=modulation, **second)
    shortcut = x if block.conv_shortcut is None else block.conv_shortcut(x)
    return convolution.convolve(block.conv2, h, residual=shortcut.to(dtype), **second)
