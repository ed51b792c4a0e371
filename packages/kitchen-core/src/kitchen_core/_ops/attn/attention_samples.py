"""Inputs for the checks of INT8 attention and Sol-Attn: one head each, as (rows, D) in fp32."""

import torch
from torch import Tensor

from kitchen_core._ops.common.draws import normal


def with_outliers(
    generator: torch.Generator, rows: int, keys: int, channels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v with all that the kernels treat specially: a large channel, a large value and a sink."""
    q, k, v = (normal(generator, count, channels) for count in (rows, keys, keys))
    q[:, :2], k[:, :2] = q.new_tensor([50, 3]), q.new_tensor([1, 0])
    k[7, 1], v[7] = 1.5 * channels**0.5, v[7] / 50
    k[9, 1], v[9] = -(channels**0.5), v[9] * 50
    return q, k, v


def with_weak_keys(
    generator: torch.Generator, rows: int, channels: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q, k, v and a bias for each key, where all hangs on the weights being rounded to nearest.

    Beside one key of 255 units, the others weigh just under 1 and just over 0 in turn, with opposite values.
    """
    key = torch.arange(64)
    sign = (key % 2 * 2 - 1).float()
    bias = ((0.5 + 0.49 * sign) / 255).log().masked_fill(key == 0, 0)
    v = sign[:, None] * normal(generator, channels).sign()
    return normal(generator, rows, channels), torch.zeros_like(v), v, bias
