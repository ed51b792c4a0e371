"""The norm, RoPE and joining of a fused block, against the formula in float64."""

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import Stream, rope_tokens
from measures import nrmse


def formula(x, weight, angles, head_dim, split_half):
    """`angles` has one for each pair."""
    y = x.double()
    if weight is not None:
        y = functional.rms_norm(
            y.unflatten(-1, (-1, len(weight))), weight.shape, weight.double(), 1e-6
        ).flatten(-2)
    pairs = angles.shape[-1]
    y = y.unflatten(-1, (-1, max(head_dim, 2 * pairs))).clone()
    first, second = (
        (slice(pairs), slice(pairs, 2 * pairs)) if split_half else (slice(i, 2 * pairs, 2) for i in (0, 1))
    )
    turned = torch.complex(y[..., first], y[..., second]) * torch.exp(1j * angles.double()).unsqueeze(-2)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y.flatten(-2)


def tables(angles, form):
    if form == "complex":
        return (torch.stack((angles.cos(), angles.sin()), -1).flatten(-2),)
    twice = torch.cat((angles, angles), -1) if form == "split" else angles.repeat_interleave(2, -1)
    return twice.cos(), twice.sin()


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2.5e-3), (torch.float32, 1e-6)])
@pytest.mark.parametrize(
    ("heads", "head_dim", "norm", "pairs", "form"),
    [
        (3, 128, 128, 64, "real"),
        (24, 128, 128, 64, "complex"),
        (56, 128, 128, 48, "split"),
        (12, 128, 1536, 64, "real"),
        (33, 64, 2112, 1056, "real"),
        (32, 256, 8192, 128, "split"),
        (5, 8, 0, 4, "real"),
    ],
)
def test_one_stream(heads, head_dim, norm, pairs, form, dtype, error, backend):
    x = torch.randn(2, 3, 3 * heads * head_dim).to(dtype).chunk(3, -1)[1]
    weight, angles = torch.randn(norm).half() if norm else None, torch.randn(2, 3, pairs)
    stream = Stream(x, weight, *tables(angles, form))
    out = backend.run(rope_tokens, [stream], head_dim, 1e-6, form == "split")
    assert nrmse(out, formula(x, weight, angles, head_dim, form == "split")) < error


@pytest.mark.parametrize("own_tables", [False, True])
def test_two_streams(own_tables, backend):
    text, image, weights, angles = (
        torch.randn(2, 2, 64),
        torch.randn(2, 5, 65)[..., 1:],
        torch.randn(2, 32),
        torch.randn(7, 16),
    )
    streams = [
        Stream(text, weights[0], *tables(angles, "real")),
        Stream(image, weights[1], *(tables(angles[2:], "real") if own_tables else ())),
    ]
    parts = (
        formula(text, weights[0], angles[:2], 32, False),
        formula(image, weights[1], angles[2:], 32, False),
    )
    assert nrmse(backend.run(rope_tokens, streams, 32, 1e-6), torch.cat(parts, 1)) < 1e-6
    assert torch.equal(
        backend.run(rope_tokens, [Stream(text), Stream(image)], 32), torch.cat((text, image), 1)
    )


def test_tables_that_are_too_short_are_refused():
    with pytest.raises(ck.ArgumentError, match=r"cos is of shape \(3, 32\)"):
        rope_tokens([Stream(torch.ones(1, 3, 64), None, torch.ones(3, 32)), Stream(torch.ones(1, 1, 64))], 32)
