"""Hopper's own loop for exact attention. It packs nothing, so it must keep the edge rules itself."""

import math

import pytest
import torch

import kitchen_core as ck
from cases.attn_exact import inputs, verify
from kitchen_attn import _exact
from kitchen_core._machine.plugin import portable_loops
from kitchen_core._ops.attn.exact import ATTENTION
from kitchen_core._sdk import recording
from measures import same_bits

WIDTHS = pytest.mark.parametrize("channels", [64, 128, 512])


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@WIDTHS
def test_it_is_the_default_and_a_replay_follows_the_switch(channels, hopper):
    q, k, v = hopper.place(inputs((1, 2, 200, channels), 200)).values()
    with recording() as calls:
        ck.attention(q, k, v)
    assert calls[0].choice.kernel
    with ck.use_backend("cuda"):
        for _ in range(2):
            assert kernels_of(lambda: ck.attention(q, k, v)) == [f"exact_hopper_f16_{channels}"]
        with portable_loops():
            assert kernels_of(lambda: ck.attention(q, k, v)) == ["half_pack", f"half_attend_f16_{channels}"]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_first_use_check_meets_every_kernel(hopper):
    samples = [hopper.place(sample.args) for sample in ATTENTION.samples(torch.Generator().manual_seed(0))]
    with hopper.running():
        ran = kernels_of(lambda: [ATTENTION(*args) for args in samples])
    assert len({name for name in ran if name.startswith("exact_hopper")}) == 6
    assert len({name for name in ran if name.startswith("half_attend")}) == 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [5, 40, 64, 72, 128, 264, 512])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (193, 128), (64, 129), (385, 700)])
def test_ragged_sizes_and_grouped_heads(dtype, channels, rows, keys, hopper):
    arguments = inputs((2, 4, rows, channels), keys, 2, dtype=dtype) | {"return_lse": True}
    verify(hopper.run(ck.attention, **arguments), **arguments)


@WIDTHS
def test_many_items_to_a_block_give_the_bits_of_one(channels, hopper, monkeypatch):
    arguments = inputs((3, 70, 400, channels), 300)
    whole = hopper.run(ck.attention, **arguments)
    monkeypatch.setattr(_exact, "most_blocks", 50)
    assert same_bits(hopper.run(ck.attention, **arguments), whole)


def test_expanded_operands(hopper):
    q, k, v = hopper.place(inputs((2, 3, 200, 64), 300)).values()
    views = q[:, :, :1].expand_as(q), k[:1, :1].expand_as(k), v[:, :1].expand_as(v)
    with hopper.running():
        assert same_bits(ck.attention(*views), ck.attention(*(x.contiguous() for x in views)))


@WIDTHS
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("key", [3, 200, 399], ids=["first tile", "plain tile", "last tile"])
def test_what_is_not_finite_spoils_what_it_reaches(channels, bad, key, hopper):
    q, k, v = inputs((1, 3, 70, channels), 400).values()
    # So that an infinity gives scores of one sign.
    q[..., 9] = k[..., 9] = 1
    clean = hopper.run(ck.attention, q, k, v)
    k[0, 0, key, 9] = v[0, 1, key, 9] = q[0, 2, 66, 9] = bad
    spoilt = torch.zeros(q.shape, dtype=torch.bool)
    spoilt[0, 0] = spoilt[0, 1, :, 9] = spoilt[0, 2, 66] = True
    out = hopper.run(ck.attention, q, k, v)
    assert torch.equal(~out.isfinite(), spoilt)
    assert same_bits(out[~spoilt], clean[~spoilt])


@WIDTHS
@pytest.mark.parametrize("slope", [0.02, 1, -1])
@pytest.mark.parametrize("scale", [0.125, 0.0, -0.125])
def test_scores_that_climb_or_fall(channels, slope, scale, hopper):
    q, k, v = inputs((1, 1, 70, channels), 700).values()
    # In the last channel: a large partial sum would be truncated at every later step.
    q[..., -1], k[..., -1] = torch.linspace(0, 1, 70), slope * torch.arange(700)
    options = {"scale": scale, "return_lse": True}
    verify(hopper.run(ck.attention, q, k, v, **options), q, k=k, v=v, **options)
