"""Which of a model's attention calls go where."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import discovery
from kitchen_models._attention import Router, Routing
from measures import nrmse

# So low a threshold makes every block exact, and the result comparable.
SETTINGS = km.Attention(tau=-1e3, sparse_from=200, int8_from=100)


def routed(settings, *args, **kwargs):
    with recording() as calls, Routing(Router(settings)):
        out = sdpa(*args, **kwargs)
    return out, [call.op.name for call in calls]


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "options", "op"),
    [
        (200, 200, 16, {}, "sol_attn"),
        (200, 200, 16, {"scale": 0.1, "enable_gqa": True}, "sol_attn"),
        (200, 200, 16, {"attn_mask": torch.arange(400).view(2, 1, 1, 200) % 3 > 0}, "sol_attn"),
        (200, 200, 16, {"attn_mask": (torch.arange(200)[None] > 99) * -1e4}, "sol_attn"),
        (200, 200, 16, {"attn_mask": torch.ones(200, 200, dtype=torch.bool).tril()}, "int8_attention"),
        (199, 199, 16, {}, "int8_attention"),
        (5, 200, 16, {"scale": 0.1, "enable_gqa": True}, "int8_attention"),
        (200, 100, 16, {}, "int8_attention"),
        (200, 99, 16, {}, None),
        (200, 200, 16, {"is_causal": True}, None),
        (200, 200, 257, {}, None),
    ],
)
def test_each_call_takes_its_route(queries, keys, head_dim, options, op):
    q = torch.randn(2, 4, queries, head_dim)
    k, v = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, keys, head_dim)
    out, ops = routed(SETTINGS, q, k, v, **options)
    assert ops == ([op] if op else [])
    assert nrmse(out, sdpa(q, k, v, **options)) < 0.03


@pytest.mark.parametrize(
    ("settings", "keys", "head_dim", "options", "op"),
    [
        (SETTINGS, 99, 16, {"scale": 0.1, "enable_gqa": True}, "attention"),
        (SETTINGS, 99, 16, {"attn_mask": torch.arange(99)[None] % 3 > 0}, "attention"),
        (SETTINGS, 200, 16, {"is_causal": True}, "attention"),
        (SETTINGS, 200, 512, {}, "attention"),
        (SETTINGS, 200, 520, {}, None),
        (km.Attention(int8_from=None), 1024, 16, {}, "attention"),
    ],
)
def test_what_is_not_for_int8_is_exact_in_16_bits(settings, keys, head_dim, options, op):
    q = torch.randn(1, 2, 200, head_dim).half()
    k, v = torch.randn(2, 1, 1 if "enable_gqa" in options else 2, keys, head_dim).half()
    out, ops = routed(settings, q, k, v, **options)
    assert ops == ([op] if op else [])
    assert nrmse(out, sdpa(q.float(), k.float(), v.float(), **options)) < 1e-3


@pytest.mark.parametrize("tokens", [slice(70), slice(-70, None), slice(300, 310)], ids=str)
def test_conditioning_tokens_are_exact_both_ways(tokens):
    q, k, v = torch.randn(3, 1, 1, 650, 16)
    dense = sdpa(q, k, v)
    plain, _ = routed(km.Attention(tau=1e3, sparse_from=0), q, k, v)
    settings = km.Attention(tau=1e3, sparse_from=0, exact_tokens=tokens)
    out, _ = routed(settings, q, k, v)
    assert (
        nrmse(out[:, :, tokens], dense[:, :, tokens])
        < 1e-5
        < 0.3
        < nrmse(plain[:, :, tokens], dense[:, :, tokens])
    )
    # A pooled block shows only the sum of its values.
    first, second, *_ = range(650)[tokens]
    v[:, :, [first, second]] = v[:, :, [second, first]]
    assert (routed(settings, q, k, v)[0] != out).any(-1).all()


@pytest.mark.parametrize(
    ("times", "early"),
    [
        ([9, 7, 5, 3, 9, 7, 5], "1100110"),
        ([9, 9, 7, 7, 5, 5, 6, 6], "11110011"),
        ([0, 1, 2, 3, 0, 1, 2], "1100110"),
        # One call to warm up shifts the count, but only for that generation.
        ([5, 9, 8, 7, 6, 9, 8, 7], "11110110"),
    ],
)
def test_steps_are_counted_from_timesteps(times, early):
    router, found = Router(km.Attention(tau=1, dense_steps=2)), ""
    for time in times:
        router.note_timestep(time)
        found += str(int(router.early))
    assert found == early


@pytest.mark.parametrize(
    "settings",
    [
        {"tau": float("nan")},
        {"dense_steps": 0.2, "tau": 1},
        {"dense_steps": 3},
        {"int8_from": -1},
        {"token_aug": 5, "tau": 1},
        {"exact_tokens": 512, "tau": 1},
        {"exact_tokens": slice(0, 9, 2), "tau": 1},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ck.ArgumentError, match=f"Attention: {next(iter(settings))} is"):
        km.Attention(**settings)


def test_a_gpu_without_the_kernel_keeps_pytorch(kernel_backend, monkeypatch):
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    monkeypatch.delitem(discovery.kernels, "int8_attention")
    q = torch.randn(1, 1, 128, 64, device=kernel_backend.device)
    with pytest.warns(ck.FallbackWarning, match="PyTorch in place of int8_attention") as warnings:
        assert [routed(SETTINGS, q, q, q)[1] for _ in range(2)] == [[], []]
    assert len(warnings) == 1
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    with pytest.raises(ck.NoCapableBackendError):
        routed(SETTINGS, q, q, q)
