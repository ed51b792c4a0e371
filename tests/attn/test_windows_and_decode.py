"""Attention in windows and decode attention beyond the table of cases, and ComfyUI's memory functions."""

import math
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kitchen_core as ck
from cases.attn_windows import masked_attention, window_mask
from kitchen_core._ops.common import chunks
from low_bit import reference, theirs
from measures import nrmse, same_bits

THREE = st.lists(st.integers(1, 9), min_size=3, max_size=3)


@given(THREE, THREE, st.lists(st.booleans(), min_size=3, max_size=3))
def test_any_grid_and_window(backend, grid, sizes, causal):
    q, k, v = torch.randn(3, 1, min(grid[0], 6), *grid[1:], 1, 8).half()
    rules = ["causal" if flag else "sliding" for flag in causal]
    mask = window_mask(q.shape[1], q.shape[1:4], rules, sizes[0], [sizes[1:]])
    expected = masked_attention(*(x.flatten(1, 3) for x in (q, k, v)), mask)[0]
    assert (backend.run(ck.na3d, q, k, v, sizes, causal).flatten(1, 3) - expected).abs().max() < 4e-3


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_sizes_and_flags_may_be_arrays_which_a_replay_reads_anew(array, backend):
    tensors = backend.place(tuple(torch.randn(3, 1, 3, 4, 5, 1, 8).half()))
    for sizes, flags in (([2, 3, 4], [True, False, False]), ([3, 2, 1], [False, True, False])):
        assert same_bits(ck.na3d(*tensors, array(sizes), array(flags)), ck.na3d(*tensors, sizes, flags))


@pytest.mark.parametrize("where", range(3))
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_reaches_only_the_queries_that_see_it(where, bad, backend):
    tensors = torch.randn(3, 1, 4, 6, 7, 1, 16).half()
    tensors[where, 0, 1, 2, 3, 0, 5] = bad
    token = (1 * 6 + 2) * 7 + 3
    sees = (
        window_mask(4, (4, 6, 7), ["sliding"] * 3, 3, [[3, 3]])[:, token]
        if where
        else torch.arange(168) == token
    )
    assert torch.equal(~backend.run(ck.na3d, *tensors, 3).view(168, 16).isfinite().all(1), sees)


@pytest.mark.parametrize("room", [1 << 16, 1 << 18, 3 << 18])
def test_passes_of_any_size_give_the_same_bits(room, kernel_backend, monkeypatch):
    q, (k, v) = torch.randn(1, 17, 4, 7, 6, 16).half(), torch.randn(2, 1, 20, 4, 7, 3, 16).half()
    expected = kernel_backend.run(ck.window_attention, q, k, v, (3, 3), 4)
    monkeypatch.setattr("kitchen_attn._windows.PASS_BYTES", room)
    before = len(kernel_backend.machine.launches) if kernel_backend.machine else 0
    assert same_bits(kernel_backend.run(ck.window_attention, q, k, v, (3, 3), 4), expected)
    assert not kernel_backend.machine or len(kernel_backend.machine.launches) - before > 2


def test_planes_more_than_4_gib_apart(gpu):
    wide = torch.randn(1, 3, 1 << 31, device=gpu.device, dtype=torch.half)
    q, k, v = wide[..., : 3 * 2240].unflatten(2, (3, 5, 7, 1, 64)).unbind(2)
    with gpu.running():
        assert same_bits(ck.na3d(q, k, v, 3), ck.na3d(q.contiguous(), k.contiguous(), v.contiguous(), 3))


@pytest.mark.parametrize(("planes", "span", "blocks"), [(3, 3, 2), (3, 2, 3), (1, 1, 1)])
def test_boxes_span_two_planes_only_where_that_saves_scores(planes, span, blocks, simulated):
    """The first is the shape of the first-use check's sample."""
    q = torch.randn(1, planes, 4, 7, 1, 64).half()
    simulated.run(ck.na3d, q, q, q, (span, 3, 5))
    assert simulated.machine.launches[-1].grid[0] == blocks


def test_a_wave_multiplies_little_more_than_its_window(simulated):
    """At 11 x 11 x 11 an inner wave's tiles hold 12 x 16 x 16 keys, and its block's 12 x 20 x 20."""
    if simulated.name != "gfx1201":
        pytest.skip("the tiles are the same on every family")
    q = torch.randn(1, 16, 20, 24, 1, 64).half()
    simulated.run(ck.na3d, q, q, q, 11)
    scores = simulated.machine.launches[-1].counts.matrix * 16**3 / (2 * 64)
    assert 11**3 / (scores / q[..., 0].numel()) > 0.43


@pytest.mark.parametrize("tree", [False, True])
def test_the_merges_are_the_peers(tree):
    q, (k, v), (own_k, own_v) = (
        torch.randn(2, 4, 5, 32),
        torch.randn(2, 2, 2, 20, 32),
        torch.randn(2, 2, 2, 5, 32),
    )
    out, lse = ck.flash_attention_decode_gqa(q, k, v, torch.tensor([13, 0], dtype=torch.int32), True, False)
    name = f"flash_attention_decode_{'tree' if tree else 'step'}_merge"
    args = out, lse, q, own_k, own_v, *[torch.tensor([1, 3, 5, 11, 21], dtype=torch.int32)] * tree
    merged = torch.empty_like(out)
    assert getattr(ck, name)(*args, merged) is merged
    assert nrmse(merged, theirs(name, *args, torch.empty_like(out))) < 1e-6


def test_decode_follows_the_length_on_the_device_when_it_is_replayed(kernel_backend):
    q, (k, v) = torch.randn(1, 1, 4, 64).half(), torch.randn(2, 1, 300, 2, 64).half()
    tensors = kernel_backend.place((q, k, v, torch.zeros(1, dtype=torch.int32)))
    for length in (1, 300, 77):
        tensors[3].fill_(length)
        assert (
            nrmse(ck.flash_attention_decode(*tensors), reference(ck.flash_attention_decode, *tensors)) < 1e-3
        )


def test_availability(backend):
    for ask in (
        ck.vsa2_attn_is_available,
        ck.flash_attention_decode_is_available,
        ck.flash_attention_decode_gqa_is_available,
    ):
        assert ask(backend.device) == backend.is_kernel
    assert not ck.flash_attention_decode_gqa_is_available(backend.device, torch.float32)


@pytest.mark.parametrize("distance", [-40, -3, 0, 5, 17, 100])
def test_memmove_is_right_where_the_two_overlap(distance, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 16)
    memory = torch.arange(250, dtype=torch.uint8)
    expected = memory.clone()
    expected[48 + distance : 148 + distance] = memory[48:148]
    ck.memmove(memory[48 + distance : 148 + distance], memory[48:148].view(torch.int32).view(5, 5))
    assert torch.equal(memory, expected)


def test_an_allocation_context_is_accepted():
    ck.set_allocation_context(nullcontext())
    with pytest.raises(ck.ArgumentError, match="context is of type int"):
        ck.set_allocation_context(3)


GRID, ROWS, LENGTH = (
    torch.zeros(1, 2, 3, 4, 2, 8),
    torch.zeros(1, 9, 2, 128),
    torch.ones(1, dtype=torch.int32),
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ck.na3d(GRID, GRID, GRID, [3, 3]),
            r"na3d: kernel_size is \[3, 3\]; it must be one value, or 3",
        ),
        (lambda: ck.na3d(GRID, GRID, GRID, 0), "kernel_size is .* at least 1"),
        (lambda: ck.na3d(GRID, GRID, GRID, 3, 0.125), "is_causal is 0.125; it must be None, a bool, or 3"),
        (lambda: ck.na3d(GRID, GRID, GRID, 3, "false"), "is_causal is 'false'"),
        (lambda: ck.na2d(GRID, GRID, GRID, 3), "na2d: q is of shape .* 5-dimensional"),
        (lambda: ck.na3d(GRID, GRID[:, :1], GRID, 3), "na3d: k is of shape"),
        (lambda: ck.window_attention(GRID, GRID[:, :1], GRID[:, :1], (3, 3)), "Tk >= 2"),
        (lambda: ck.window_attention(GRID, GRID, GRID, [(3, 3)] * 3), "windows is 3 pairs"),
        (lambda: ck.window_attention(GRID, GRID, GRID, 3), "windows is 3"),
        (lambda: ck.window_attention(GRID, GRID, GRID, (3, 3), 0), "temporal_window is"),
        (lambda: ck.flash_attention_decode(ROWS, ROWS, ROWS, LENGTH), r"q is of shape .* \(1, 1, 2, 128\)"),
        (
            lambda: ck.flash_attention_decode_gqa(ROWS, ROWS, ROWS, LENGTH.long()),
            "kv_lengths is of dtype torch.int64",
        ),
        (
            lambda: ck.vsa2_attn(ROWS, ROWS, ROWS, None, [1, 2, 4], 2, 1),
            r"q is of shape .* \(1, 10, 2, 128\)",
        ),
        (
            lambda: ck.vsa2_attn(ROWS, ROWS, ROWS, None, [1, 2, 4], 1, 1, token_order=torch.arange(1, 10)),
            "token_order is without 0; it must be a permutation of 0 to 8",
        ),
        (
            lambda: ck.flash_attention_decode(ROWS[:, :1], ROWS, ROWS[:, :5], LENGTH),
            r"v is of shape \(1, 5, 2, 128\); it must be of shape \(1, 9, 2, 128\)",
        ),
        (lambda: ck.memmove(ROWS, GRID), "src is 1536 bytes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ck.ArgumentError, match=message):
        call()


def test_the_docs_list_just_the_peers_names_that_we_lack():
    peer = pytest.importorskip("comfy_kitchen")
    page = (Path(__file__).parents[2] / "docs" / "comfy-kitchen.md").read_text(encoding="utf-8")
    listed = {
        name
        for row in page.splitlines()
        if row.startswith("| `")
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    assert listed & set(peer.__all__) == set(peer.__all__) - set(ck.__all__)
