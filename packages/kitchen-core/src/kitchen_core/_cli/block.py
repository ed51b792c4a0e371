"""A transformer block with random weights, in plain PyTorch and quantized, for the demo and the benchmark.

It has no norms and no residual connections, which would hide the error of the quantized ops.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core


class Widths(NamedTuple):
    hidden: int
    heads: int
    head_dim: int
    mlp: int


H3 = Widths(hidden=5376, heads=56, head_dim=128, mlp=14336)


class Linear(NamedTuple):
    weight: Tensor
    codes: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, weight: Tensor) -> "Linear":
        return cls(weight, *kitchen_core.quantize_int8_convrot_weight(weight, 256))

    def plain(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def quantized(self, library: ModuleType, x: Tensor, input_act: str | None = None) -> Tensor:
        return library.int8_linear(
            x, self.codes, self.scales, out_dtype=x.dtype, convrot=True, input_act=input_act
        )


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's attention in Sol-Attn's layout, (B, T, H, D)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class Block(NamedTuple):
    widths: Widths
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear

    @classmethod
    def random(cls, widths: Widths, dtype: torch.dtype, local_attention: bool = False) -> "Block":
        """With `local_attention` keys equal queries, so that a token attends to those that resemble it."""
        hidden, inner, mlp = widths.hidden, widths.heads * widths.head_dim, widths.mlp
        shapes = [(3 * inner, hidden), (hidden, inner), (2 * mlp, hidden), (hidden, mlp)]
        weights = [torch.randn(n, k, dtype=dtype).mul_(k**-0.5) for n, k in shapes]
        if local_attention:
            weights[0][inner : 2 * inner] = weights[0][:inner]
        return cls(widths, *map(Linear.quantize, weights))

    def plain(self, x: Tensor) -> Tensor:
        x = dense_attention(*self._heads(self.qkv.plain(x))).flatten(2)
        gate, value = self.up.plain(self.out.plain(x)).chunk(2, dim=-1)
        return self.down.plain(functional.silu(gate) * value)

    def quantized(self, library: ModuleType, x: Tensor, tau: float) -> Tensor:
        x = library.sol_attn(*self._heads(self.qkv.quantized(library, x)), tau=tau).flatten(2)
        x = self.up.quantized(library, self.out.quantized(library, x))
        return self.down.quantized(library, x, "swiglu")

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.unflatten(-1, (3, self.widths.heads, self.widths.head_dim)).unbind(2)
