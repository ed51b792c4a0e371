"""Exact attention at its edges: masks, values that are not finite, extreme scores, views and bad input."""

import math

import pytest
import torch

import kitchen_core as ck
from cases.attn_exact import expected, inputs, verify
from measures import ROUNDING, nrmse, same_bits

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
NON_FINITE = pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
# A wave with two groups of rows, and two waves with one.
WIDTHS = pytest.mark.parametrize("channels", [32, 272])


def qkv(rows, keys, channels=32, dtype=torch.float16):
    return inputs((1, 1, rows, channels), keys, dtype=dtype).values()


def check(backend, q, k, v, **options):
    verify(backend.run(ck.attention, q, k, v, **options), q, k=k, v=v, **options)


def finite_rows(out):
    return out.isfinite().all(-1).flatten()


@pytest.mark.parametrize("keys", [20, 128])
@pytest.mark.parametrize("shape", [(1,), (5, 1)], ids=["by key", "by row"])
@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_a_row_with_no_key_is_zero(keys, shape, hidden, backend):
    mask = torch.full(shape, hidden)
    out, lse = backend.run(ck.attention, *qkv(5, keys), attn_mask=mask, return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


def test_rows_whose_first_keys_are_hidden(backend):
    check(backend, *qkv(40, 200), attn_mask=torch.arange(200) >= 96, return_lse=True)
    check(backend, *qkv(70, 70), attn_mask=torch.arange(70) >= 40, is_causal=True, return_lse=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32], ids=str)
@WIDTHS
def test_one_hidden_key_is_noticed_anywhere_in_a_tile(dtype, channels, backend):
    """Each head hides another key, whose value would show."""
    hidden = torch.tensor([32, 47, 49, 63]).view(1, 4, 1, 1) == torch.arange(64)
    mask = ~hidden if dtype == torch.bool else (hidden * -10000.0).to(dtype)
    q, k, v = inputs((1, 4, 3, channels), 64).values()
    check(backend, q, k, v.masked_fill(hidden.mT, 1000), attn_mask=mask)


@DTYPES
@pytest.mark.parametrize("low", [-10000.0, "least of the dtype", torch.finfo(torch.float32).min])
@pytest.mark.parametrize("live", [slice(50), slice(70, None)], ids=["first", "last"])
def test_a_very_low_bias_is_as_good_as_a_mask(dtype, low, live, backend):
    q, k, v = qkv(20, 130, dtype=dtype)
    bias = torch.full((130,), low) if isinstance(low, float) else q.new_full((130,), torch.finfo(dtype).min)
    bias[live] = 0
    k[:, :, bias < 0] *= 100
    v[:, :, bias < 0] *= 100
    result = backend.run(ck.attention, q, k, v, attn_mask=bias, return_lse=True)
    verify(result, q, k=k, v=v, attn_mask=bias == 0, return_lse=True)


@pytest.mark.parametrize("low", [-1000.0, torch.finfo(torch.bfloat16).min, torch.finfo(torch.float32).min])
def test_a_row_whose_keys_are_all_very_low_still_has_them(low, backend):
    check(backend, *qkv(5, 100), attn_mask=torch.full((100,), low), return_lse=True)


def test_the_lowest_biases_keep_their_order(backend):
    bias = torch.full((100,), torch.finfo(torch.float32).min)
    bias[60:70] *= 0.9
    check(backend, *qkv(5, 100), attn_mask=bias, return_lse=True)


@NON_FINITE
@WIDTHS
def test_a_bad_query_spoils_its_row_alone(bad, channels, backend):
    q, k, v = qkv(20, 40, channels)
    # So that an infinity makes all of the row's scores alike.
    k[..., -1] = 1
    mask = torch.ones(20, 40, dtype=torch.bool)
    mask[18] = False
    clean = backend.run(ck.attention, q, k, v, attn_mask=mask)
    q[0, 0, [3, 18], -1] = bad
    out, lse = backend.run(ck.attention, q, k, v, attn_mask=mask, return_lse=True)
    others = q.isfinite().all(-1)
    assert not out[~others].isfinite().any()
    assert not lse[~others].isfinite().any()
    assert same_bits(out[others], clean[others])


@DTYPES
@WIDTHS
def test_no_bit_of_a_row_depends_on_the_other_queries(dtype, channels, backend):
    """The others make the wave take its careful path, and move their references."""
    q, k, v = qkv(16, 130, channels, dtype)
    clean = backend.run(ck.attention, q, k, v, scale=0.2, return_lse=True)
    q[:, :, 8:] *= 30
    q[:, :, 15] = math.nan
    changed = backend.run(ck.attention, q, k, v, scale=0.2, return_lse=True)
    assert all(same_bits(a[:, :, :8], b[:, :, :8]) for a, b in zip(changed, clean, strict=True))


@NON_FINITE
@pytest.mark.parametrize("name", "kv")
@pytest.mark.parametrize("hiding", ["causal", "bool", "float"])
def test_a_bad_key_or_value_spoils_just_the_rows_that_see_it(bad, name, hiding, backend):
    tensors = inputs((1, 1, 100, 32), 100)
    earlier = torch.ones(100, 100, dtype=torch.bool).tril()
    mask = {"causal": None, "bool": earlier, "float": torch.where(earlier, 0.0, -math.inf)}[hiding]
    want, _ = expected(**tensors, is_causal=True)
    tensors[name][0, 0, 37, 21] = bad
    out = backend.run(ck.attention, **tensors, attn_mask=mask, is_causal=mask is None)
    assert not out[:, :, 37:].isfinite().any()
    assert nrmse(out[:, :, :37], want[:, :, :37]) < ROUNDING[torch.float16]


@NON_FINITE
@DTYPES
def test_without_a_mask_a_bad_key_spoils_its_head_and_a_bad_value_its_channel(bad, dtype, backend):
    q, k, v = inputs((1, 3, 5, 32), 100, dtype=dtype).values()
    k[0, 0, 70, 9] = v[0, 1, 70, 9] = bad
    spoilt = torch.zeros(q.shape, dtype=torch.bool)
    spoilt[0, 0] = spoilt[0, 1, :, 9] = True
    assert torch.equal(~backend.run(ck.attention, q, k, v).isfinite(), spoilt)


@WIDTHS
def test_what_padding_holds_changes_no_bit(channels, backend):
    q, k, v = qkv(20, 90, channels, torch.bfloat16)
    live = torch.arange(90) < 50
    clean = backend.run(ck.attention, q, k, v, attn_mask=live)
    junk = torch.tensor([math.nan, math.inf, 3e38, -3e38]).repeat(10)[:, None]
    k[:, :, 50:], v[:, :, 50:] = junk, junk.roll(1)
    assert same_bits(backend.run(ck.attention, q, k, v, attn_mask=live), clean)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_mask_entry_spoils_its_row(bad, backend):
    bias = torch.zeros(6, 80)
    bias[2, 45] = bad
    out = backend.run(ck.attention, *qkv(6, 80), attn_mask=bias)
    assert finite_rows(out).tolist() == [True, True, False, True, True, True]


def test_zero_keys_and_values_give_zeros(backend):
    q, k, v = qkv(5, 70)
    assert not backend.run(ck.attention, q, 0 * k, 0 * v).any()


@DTYPES
@WIDTHS
@pytest.mark.parametrize("slope", [0.02, 0.2, 5, -5])
def test_scores_that_climb_or_fall(dtype, channels, slope, backend):
    """The softmax's reference must follow them, slowly or at every tile."""
    q, k, v = qkv(18, 160, channels, dtype)
    q[..., 0], k[..., 0] = torch.linspace(0, 1, 18), slope * torch.arange(160)
    result = backend.run(ck.attention, q, k, v, scale=0.125, return_lse=True)
    verify(result, q, k=k, v=v, scale=0.125, return_lse=True)


@DTYPES
def test_the_largest_fp16_inputs_do_not_overflow(dtype, backend):
    """Scores reach 10^10. Keys come in equal pairs that lie in different tiles, and each pair ties."""
    q, k, v = qkv(8, 96, dtype=dtype)
    q, k = 65280 * q.sign(), 65280 * k.sign()
    k[:, :, 64:72] = k[:, :, 8:16] = q
    check(backend, q, k, 30000 * v.clamp(-2, 2))


def test_many_weak_keys_keep_their_mass_beside_a_strong_one(backend):
    """Each weighs 2^-21.3 of the strong key, where fp16 would have three bits left."""
    q, k, v = (torch.zeros(1, 1, count, 16, dtype=torch.float16) for count in (1, 513, 513))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, 14.765625, 1000
    out = backend.run(ck.attention, q, k, v, scale=1.0)
    assert nrmse(out, expected(q, k, v, 1.0)[0]) < 2 * ROUNDING[torch.float16]


def test_shards_of_the_keys_merge_by_their_lse(backend):
    q, k, v = qkv(20, 150)
    shards = zip(k.split(70, 2), v.split(70, 2), strict=True)
    outs, lses = zip(
        *(backend.run(ck.attention, q, *shard, return_lse=True) for shard in shards), strict=True
    )
    merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
    assert nrmse(merged, expected(q, k, v)[0]) < ROUNDING[torch.float16]


def test_slices_of_a_fused_projection_give_a_result_in_token_order(backend):
    q, k, v = torch.randn(2, 50, 3, 2, 40).half().permute(2, 0, 3, 1, 4)
    out = backend.run(ck.attention, q, k, v)
    plain = backend.run(ck.attention, q.contiguous(), k.contiguous(), v.contiguous())
    assert out.transpose(1, 2).is_contiguous()
    assert plain.is_contiguous()
    assert same_bits(out, plain)


def test_expanded_keys_and_masks(backend):
    q, k, v = inputs((2, 2, 20, 32), 40).values()
    k, v = k[:1, :1].expand_as(k), v[:, :1].expand_as(v)
    check(backend, q, k, v, attn_mask=(torch.arange(40) < 37).expand(2, 2, 20, 40))


def test_fp32_runs_on_the_reference_with_a_warning(kernel_backend, monkeypatch):
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    tensors = inputs((1, 2, 20, 32), 40, dtype=torch.float32)
    with pytest.warns(ck.FallbackWarning, match="fp16 and bf16, not fp32"):
        out = ck.attention(**kernel_backend.place(tensors))
    assert nrmse(out.cpu(), expected(**tensors)[0]) < 1e-6


def test_the_reference_gives_the_same_in_small_pieces(monkeypatch):
    monkeypatch.setattr("kitchen_core._ops.common.chunks._CHUNK_ELEMENTS", 700)
    tensors = inputs((2, 4, 30, 8), 40, key_heads=2) | {"attn_mask": torch.randn(2, 4, 30, 40)}
    for is_causal in (False, True):
        options = {"is_causal": is_causal, "return_lse": True}
        verify(ck.attention(**tensors, **options), **tensors, **options)


X = torch.zeros(1, 4, 3, 16, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X[0]}, r"q is of shape \(4, 3, 16\); it must be 4-dim"),
        ({"q": X.double()}, "q is of dtype torch.float64"),
        ({"q": X[:, :, :0]}, "no empty axis"),
        (dict.fromkeys("qkv", torch.zeros(1, 1, 1, 513)), "D at most 512"),
        ({"k": X[:, :3]}, "Hkv a divisor of 4"),
        ({"k": X[:, :, :0]}, "Lk at least 1"),
        ({"v": X.bfloat16()}, "v is of dtype torch.bfloat16"),
        ({"v": X[..., :8]}, r"v is of shape \(1, 4, 3, 8\)"),
        ({"v": X.to("meta")}, "v is on meta"),
        ({"scale": math.nan}, "scale is nan"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.int64)}, "attn_mask is of dtype torch.int64.*torch.bool"),
        ({"attn_mask": torch.ones(3, 2)}, r"broadcastable to \(1, 4, 3, 3\)"),
    ],
)
def test_refuses(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^attention: .*{message}"):
        ck.attention(**{"q": X, "k": X, "v": X} | changes)
