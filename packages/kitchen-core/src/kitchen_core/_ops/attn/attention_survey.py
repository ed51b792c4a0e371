"""How INT8 attention spends its 8 bits, in PyTorch: the balance of Q and K, and which keys are set apart.

kitchen-attn's int8/attention_survey.hip and int8/outliers.h give the reasons for each rule.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MOST_APART = 32
_SAMPLED = 128


class Survey(NamedTuple):
    """Of some key heads."""

    balance: Tensor  # (heads, 1, D): K is multiplied by it, and Q divided
    apart: Tensor  # (heads, keys) bools


def survey(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, score_scale: float) -> Survey:
    """q is (heads, group, rows, D), k and v are (heads, keys, D), and `bias` is (keys,). All are fp32."""
    index = torch.arange(_SAMPLED, device=q.device)
    places = index * _SAMPLED + index * 37 % _SAMPLED
    weighed = bias != -math.inf
    first = weighed.byte().argmax()
    span = len(bias) - weighed.flip(0).byte().argmax() - first
    keys = first + places * span // _SAMPLED**2
    counted = weighed[keys, None]
    share = counted.float() / counted.sum().clamp_min(1)

    queries = q[:, index % q.shape[1], places * q.shape[2] // _SAMPLED**2].nan_to_num(0, 0, 0)
    q_variance, q_mean = torch.var_mean(queries, 1, correction=0, keepdim=True)
    some_k, some_v = (x[:, keys].nan_to_num(0, 0, 0).masked_fill(~counted, 0) for x in (k, v))
    k_mean = (some_k * share).sum(1, keepdim=True)
    k_variance = ((some_k - k_mean).masked_fill(~counted, 0).square() * share).sum(1, keepdim=True)
    q_sizes, k_sizes = _relative((q_mean.square() + q_variance).sqrt()), _relative(k_variance.sqrt())

    def best_scores(rows: Tensor, biases: Tensor) -> Tensor:
        centred = (rows - k_mean) * score_scale
        return (centred @ q_mean.mT + 2 * (centred.square() @ q_variance.mT).sqrt())[..., 0] + biases

    usual_score = (best_scores(some_k, bias[keys]).masked_fill(~counted.T, 0) * share.T).sum(1, keepdim=True)
    lead = best_scores(k, bias) - usual_score - (span.float() / 64).clamp_min(4).log2()
    sizes = some_v.abs().sum(2)
    sized = (sizes > 1e-30) & sizes.isfinite()
    usual_size = (sizes.log2().masked_fill(~sized, 0).sum(1) / sized.sum(1)).exp2()
    size = (v.abs().sum(2) / usual_size[:, None]).nan_to_num(1, 1)

    apart = torch.zeros_like(size, dtype=torch.bool)
    for least_size, least_lead in [(64, 6), (16, 3), (4, 0)]:
        asking = weighed & ((size >= least_size) | ((size < 0.5) & (lead >= least_lead)))
        apart |= asking & (asking.sum(1, keepdim=True) <= MOST_APART)
    return Survey(_excess(q_sizes, k_sizes) / _excess(k_sizes, q_sizes), apart)


def _relative(sizes: Tensor) -> Tensor:
    """Divided by the lower quartile of those that are not zero, which is cut to five significant bits."""
    present = sizes > 0
    rank = ((present.sum(2, keepdim=True) - 1) // 4).clamp_min(0)
    quartile = sizes.masked_fill(~present, math.inf).sort().values.gather(2, rank)
    quartile = (quartile.view(torch.int32) & -(1 << 19)).view(torch.float32)
    return sizes / quartile


def _excess(size: Tensor, other: Tensor) -> Tensor:
    return torch.fmin((size / other).sqrt(), size / 4).nan_to_num(1).clamp(1, 2**20)
