"""A fused block's norm, RoPE and joining. tests/attn/test_rope_tokens.py has the rest."""

import torch
from torch.nn import functional

from cases import Case
from kitchen_core._sdk import Stream, rope_tokens
from measures import nrmse


def joined(text, image, weight, table):
    return rope_tokens([Stream(text, weight, table), Stream(image, weight)], 32, 1e-6)


def arguments():
    shapes = {"text": (2, 2, 64), "image": (2, 3, 64), "weight": (32,), "table": (5, 32)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def verify(result, text, image, weight, table):
    heads = functional.rms_norm(torch.cat((text, image), 1).view(2, 5, 2, 32), (32,), weight, 1e-6)
    pairs, turns = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (heads, table))
    assert nrmse(result, torch.view_as_real(pairs * turns[:, None]).flatten(2)) < 1e-6


CASES = [Case(joined, "two-streams", arguments, verify, contract=True)]
