"""Zeros, extremes, masks and non-finite numbers, in dense and sparse attention."""

import math

import pytest
import torch

from cases import attn_oracle as oracle
from kitchen_core import int8_attention, sol_attn
from measures import nrmse, same_bits


def dense(q, k, v, key_mask=None, **options):
    """int8_attention in Sol-Attn's layout."""
    result = int8_attention(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=key_mask, **options)
    return (result[0].transpose(1, 2), result[1]) if options.get("return_lse") else result.transpose(1, 2)


def dense_by_row(q, k, v, key_mask=None, **options):
    """The same mask, spelt out for each row."""
    return dense(q, k, v, None if key_mask is None else key_mask.repeat(q.shape[1], 1), **options)


def sparse(q, k, v, key_mask=None, **options):
    return sol_attn(q, k, v, key_bias=key_mask, **options)


def sparse_with_tokens(*args, **options):
    return sparse(*args, token_aug=64, **options)


def all_exact(*args, **options):
    return sparse(*args, tau=-math.inf, **options)


def exactly(q, k, v, **options):
    out, lse = oracle.dense(*(x.transpose(1, 2) for x in (q, k, v)), return_lse=True, **options)
    return out.transpose(1, 2), lse


def inputs(rows=330, keys=None, heads=1, dtype=torch.bfloat16):
    return (torch.randn(1, count, heads, 64).to(dtype) for count in (rows, keys or rows, keys or rows))


both = pytest.mark.parametrize("attend", [dense, sparse])
both_exact = pytest.mark.parametrize("attend", [dense, all_exact])
all_masking = pytest.mark.parametrize("attend", [dense, dense_by_row, sparse, sparse_with_tokens])


@both
def test_a_zero_channel_of_v_gives_zeros(attend, backend):
    q, k, v = inputs(70, 330)
    v[..., 5] = 0
    out = backend.run(attend, q, k, v)
    assert out.isfinite().all()
    assert not out[..., 5].any()
    assert out[..., 6].any()


@pytest.mark.parametrize("attend", [dense, sparse, sparse_with_tokens])
def test_an_empty_prompt_gives_zeros(attend, backend):
    q, k, v = inputs(70, 330)
    assert not backend.run(attend, q, k * 0, v * 0).any()


@both_exact
def test_zero_queries_give_the_mean_value(attend, backend):
    q, k, v = inputs(3, 200)
    assert nrmse(backend.run(attend, q * 0, k, v), v.double().mean(1, keepdim=True).expand_as(q)) < 0.02


@both_exact
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 3e-6), (torch.float16, 1e4), (torch.bfloat16, 1e30)]
)
def test_the_size_of_v_does_not_matter(attend, dtype, size, backend):
    q, k, v = inputs(20, 20, dtype=dtype)
    v = (v.float() * size).to(dtype)
    assert nrmse(backend.run(attend, q, k, v), exactly(q, k, v)[0]) < 0.025


@both_exact
@pytest.mark.parametrize("size", [8.0, 100.0, 1e4])
def test_huge_scores_pick_the_matching_key(attend, size, backend):
    _, k, v = inputs(130, dtype=torch.float16)
    k = k.sign() * size
    assert nrmse(backend.run(attend, k, k, v), v) < 0.01


@both_exact
def test_many_weak_keys_outweigh_one_strong_key(attend, backend):
    """Each weak key has a 1000th of the strong one's weight: against one running maximum they round to 0."""
    q, k, v = (x * 0 for x in inputs(1, 4096, dtype=torch.float32))
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 8.0, math.log(1000), 1.0
    assert backend.run(attend, q, k, v) == pytest.approx(torch.full(q.shape, 4095 / 5095), abs=0.01)


@both_exact
def test_a_maximum_that_keeps_rising(attend, backend):
    q, k, v = (x * 0 for x in inputs(1, 640, dtype=torch.float32))
    block = torch.arange(640) // 64
    q[..., 0], k[0, :, 0, 0], v[0, :, 0] = 8.0, 30.0 * block, block[:, None]
    assert backend.run(attend, q, k, v) == pytest.approx(torch.full(q.shape, 9.0), abs=0.02)


@both_exact
def test_a_shared_key_offset_and_large_channels_cost_little(attend, backend):
    q, k, v = inputs(64, 256, dtype=torch.float32)
    q[..., 3] /= 4
    k[..., 3] *= 4
    k += 40 * torch.randn(64)
    out, lse = backend.run(attend, q, k, v + 100, return_lse=True)
    want, want_lse = exactly(q, k, v)
    assert nrmse(out - 100, want) < 0.02
    torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=0.03)


@both_exact
def test_rounding_v_has_no_bias_for_a_long_average_to_expose(attend, backend):
    """Values that cancel in pairs. On levels that are not symmetric about zero, they would leave 2e-4."""
    q, k, v = inputs(1, 4096)
    v[:, 2049:] = -v[:, 2:2049]
    v[:, 0], v[:, 1] = 5 + torch.rand(64), -6 - torch.rand(64)
    assert (backend.run(attend, q * 0, k, v) - v.double().mean(1)).abs().mean() < 3e-5


@both_exact
def test_shards_merge_by_their_log_sum_exp(attend, backend):
    """Each shard centres its own keys, on offsets that differ by several units of score."""
    q, k, v = inputs(70, 330, heads=2)
    k[:, :130] += 1.5 * torch.randn(64)
    k[:, 130:] -= 1.5 * torch.randn(64)
    shards = [
        backend.run(attend, q, k[:, part], v[:, part], return_lse=True)
        for part in (slice(130), slice(130, 330))
    ]
    outs, lses = (torch.stack(part) for part in zip(*shards, strict=True))
    merged = (outs * lses.softmax(0).mT[..., None]).sum(0)
    want, want_lse = exactly(q, k, v)
    assert nrmse(merged, want) < 0.02
    torch.testing.assert_close(lses.logsumexp(0).double(), want_lse, rtol=0, atol=0.03)


@all_masking
@pytest.mark.parametrize("pattern", ["second half", "every second"])
def test_masked_keys_have_no_weight(attend, pattern, backend):
    q, k, v = inputs(1024 if attend is sparse else 64, 1024)
    live = torch.arange(1024) < 512 if pattern == "second half" else torch.arange(1024) % 2 == 0
    v[:, live], v[:, ~live] = 1, 100
    mask = live if pattern == "second half" else torch.where(live, 0, -math.inf)
    assert (backend.run(attend, q, k, v, mask) == 1).all()


def test_the_coarse_branch_obeys_the_mask(backend):
    q, k, v = inputs(256)
    live = torch.arange(256) < 100
    v[:, live], v[:, ~live] = 1, 100
    assert (backend.run(sparse, q, k, v, live, coarse_gate=torch.ones_like(q)) == 2).all()


@all_masking
@pytest.mark.parametrize("keys", [128, 1024])
def test_no_key_at_all_gives_zeros(attend, keys, backend):
    out, lse = backend.run(attend, *inputs(128, keys), torch.zeros(keys, dtype=torch.bool), return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("attend", [dense, dense_by_row, all_exact])
def test_the_lowest_finite_bias_is_not_a_mask(attend, backend):
    q, k, v = inputs(5, 100)
    lowest = torch.full((100,), torch.finfo(torch.float32).min)
    assert nrmse(backend.run(attend, q, k, v, lowest), v.double().mean(1, keepdim=True).expand_as(q)) < 0.02
    lowest[:30] = 0
    assert nrmse(backend.run(attend, q, k, v, lowest), exactly(q, k[:, :30], v[:, :30])[0]) < 0.02


@all_masking
def test_nan_in_masked_keys_changes_nothing(attend, backend):
    q, k, v = inputs(70, 330)
    live = (torch.arange(330) < 250).view(-1, 1, 1)
    clean = backend.run(attend, q, k.masked_fill(~live, 0), v, live.flatten())
    k, v = k.masked_fill(~live, math.nan), v.masked_fill(~live, math.inf)
    assert same_bits(backend.run(attend, q, k, v, live.flatten()), clean)


def test_large_masked_keys_do_not_coarsen_the_others(backend):
    q, k, v = inputs(70, 330)
    live = torch.arange(330) < 250
    k[:, ~live], v[:, ~live] = 1e3, -1e3
    assert nrmse(backend.run(all_exact, q, k, v, live), exactly(q, k, v, attn_mask=live)[0]) < 0.02


@pytest.mark.parametrize("token_aug", [0, 64])
def test_nan_in_dead_rows_changes_nothing(token_aug, backend):
    tensors = list(inputs())
    block_len = torch.tensor([64, 3, 40, 64, 1, 5], dtype=torch.int32)
    live = oracle.live(330, block_len)
    clean = backend.run(sol_attn, *tensors, block_len=block_len, token_aug=token_aug)
    for x in tensors:
        x[:, ~live] = math.nan
    assert same_bits(
        backend.run(sol_attn, *tensors, block_len=block_len, token_aug=token_aug)[:, live], clean[:, live]
    )


@both
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_query_spoils_its_own_row_alone(attend, bad, backend):
    q, k, v = inputs(70, 330)
    q[0, 9, 0, 17] = 0
    clean = backend.run(attend, q, k, v)
    q[0, 9, 0, 17] = bad
    out, others = backend.run(attend, q, k, v), torch.arange(70) != 9
    assert not out[:, 9].isfinite().any()
    assert nrmse(out[:, others], clean[:, others]) < 0.005


@both
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_non_finite_key_spoils_its_head_and_a_value_its_channel(attend, bad, backend):
    q, k, v = inputs(20, 330, heads=3)
    k[0, 300, 0, 1] = v[0, 300, 1, 2] = bad
    expected = torch.ones(q.shape, dtype=torch.bool)
    expected[:, :, 0] = expected[:, :, 1, 2] = False
    assert torch.equal(backend.run(attend, q, k, v).isfinite(), expected)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_or_positive_infinity_in_the_mask_spoils_its_row(bad, backend):
    mask = torch.zeros(20, 100)
    mask[3, 70] = bad
    finite = backend.run(dense, *inputs(20, 100), mask).isfinite()
    assert torch.equal(finite, (torch.arange(20) != 3).view(-1, 1, 1).expand_as(finite))


@both
def test_slices_of_a_fused_buffer_and_expanded_heads_give_the_same_bits(attend, backend):
    q, k, v = torch.randn(1, 200, 3, 2, 64).half().unbind(2)
    k = k[:, :, :1].expand_as(q)
    assert same_bits(backend.run(attend, q, k, v), backend.run(attend, *(x.contiguous() for x in (q, k, v))))


@both
def test_offsets_past_32_bits(attend, backend):
    """Only the touched pages of the 8 GiB exist."""
    packed = torch.randn(1, 5, 3, 1, 64).bfloat16()
    spread = torch.empty(4 * (2**30 + 64) + 192, dtype=torch.bfloat16, device=backend.device)
    spread = spread.as_strided(packed.shape, (0, 2**30 + 64, 64, 64, 1)).copy_(packed)
    assert same_bits(backend.run(attend, *spread.unbind(2)), backend.run(attend, *packed.unbind(2)))
