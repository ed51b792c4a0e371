"""Inputs on which plain 8-bit attention goes far wrong, in the dense op and in Sol-Attn."""

import math

import pytest
import torch

from attn.test_attention_edges import all_exact, dense, dense_by_row, exactly, sparse
from measures import nrmse

KEYS, D = 1024, 64


def head(rows=64, lean=4.0):
    """Every query leans towards channel 0."""
    q, k, v = (torch.randn(1, count, 1, D) for count in (rows, KEYS, KEYS))
    q[..., 0] += lean
    return q, k, v


def small_valued_sink():
    q, k, v = head()
    k, v = 0.3 * k, v + torch.randn(D)
    k[0, 500, 0, 0], v[0, 500] = math.log(99 * KEYS) * D**0.5 / 4, 0.02 * torch.randn(D)
    return q, k, v


def unattended_large_value():
    q, k, v = head()
    k[0, 77, 0, 0], v[0, 77] = -30, 100 * v[0, 77]
    return q, k, v


def constant_channel_in_q():
    q, k, v = head(lean=100)
    k[..., 0] = 1
    return q, k, v


def weak_keys_beside_strong_ones():
    q, k, v = head(lean=8)
    k, v = 0.1 * k, torch.ones_like(v)
    k[0, ::64, 0, 0], v[0, ::64] = 7 * D**0.5 / 8, 0
    return q, k, v


@pytest.mark.parametrize("attend", [dense, all_exact])
@pytest.mark.parametrize(
    "make", [small_valued_sink, unattended_large_value, constant_channel_in_q, weak_keys_beside_strong_ones]
)
def test_the_error_stays_small(make, attend, backend):
    q, k, v = (x.half() for x in make())
    assert nrmse(backend.run(attend, q, k, v), exactly(q, k, v)[0]) < 0.05


@pytest.mark.parametrize("low", [-1e4, torch.finfo(torch.float16).min, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("attend", [dense, dense_by_row, sparse])
def test_a_very_low_bias_is_as_good_as_a_mask(attend, low, backend):
    q, k, v = (torch.randn(1, 330, 1, D).half() for _ in "qkv")
    kept = torch.arange(330)[None] < 200
    k[:, 200:] *= 300
    v[:, 200:] *= 300
    found = backend.run(attend, q, k, v, torch.where(kept, 0, low))
    assert nrmse(found, backend.run(attend, q, k, v, kept)) < 1e-3


def test_a_row_whose_keys_are_all_low_still_attends(backend):
    q, k, v = (torch.randn(1, 130, 1, D).half() for _ in "qkv")
    mask = torch.zeros(130, 130)
    mask[:, 100:], mask[5] = -1e4, -1e4
    assert nrmse(backend.run(dense, q, k, v, mask)[:, 5], exactly(q, k, v)[0][:, 5]) < 0.04
