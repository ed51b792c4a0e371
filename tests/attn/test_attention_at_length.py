"""What only a real GPU can show: accuracy, memory and index widths at the lengths of video."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kitchen_core as ck
from kitchen_core._machine.plugin import portable_loops
from measures import cosine, nrmse, same_bits

large = pytest.mark.large


def normal(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()


def heads_first(*tensors):
    return (x.transpose(1, 2) for x in tensors)


def reference(q, k, v, **options):
    with ck.use_backend("eager"):
        return ck.sol_attn(q.float(), k.float(), v.float(), **options)


def peak_bytes(call):
    """Above what was allocated before, as asked of the allocator."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.parametrize("loop", [nullcontext, portable_loops])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        *itertools.product([4096, 32768], [{}, {"tau": 1.4}, {"topk_ratio": 0.1}]),
        (18200, {"tail": False}),
    ],
    ids=str,
)
def test_sol_attn_is_close_to_its_reference_and_repeats(rows, options, loop, gpu):
    q, k, v = normal(1, rows, 3, 2, 128).unbind(2)
    with gpu.running(), loop():
        out, again = (
            ck.sol_attn(q, k, v, **options),
            ck.sol_attn(*(x.contiguous() for x in (q, k, v)), **options),
        )
    assert same_bits(out, again)
    assert cosine(out, reference(q, k, v, **options)) > 0.9995


@pytest.mark.parametrize("loop", [nullcontext, portable_loops])
@pytest.mark.parametrize("rows", [4096, 32768])
def test_token_aug_is_as_good_as_its_reference_and_repeats(rows, loop, gpu):
    """INT8 scores put a few keys on the other side of a bin's edge. That differs, but is no worse."""
    q, k, v = torch.randn(3, 1, rows, 2, 128).bfloat16().cuda()
    with gpu.running(), loop():
        out, again = (ck.sol_attn(q, k, v, 1.4, token_aug=256) for _ in range(2))
    expected = reference(q, k, v, tau=1.4, token_aug=256)
    exact = scaled_dot_product_attention(*heads_first(q, k, v)).transpose(1, 2)
    assert same_bits(out, again)
    assert cosine(out, expected) > (0.9993 if rows == 4096 else 0.9995)
    assert nrmse(out, exact) == pytest.approx(nrmse(expected, exact), rel=0.005)


def test_more_than_64_pooled_blocks_in_key_order(gpu):
    q, k, v = normal(3, 1, 9000, 2, 96)
    with gpu.running():
        out = ck.sol_attn(q, k, v, key_order_from=128)
    assert cosine(out, reference(q, k, v, key_order_from=128)) > 0.9995


@pytest.mark.parametrize(("rows", "dim"), [(1024, 128), (4096, 64), (18200, 128), (32768, 128), (4096, 256)])
def test_int8_attention_has_no_more_error_than_comfy_kitchens(rows, dim, gpu):
    peer = pytest.importorskip("comfy_kitchen")
    if not peer.int8_attention_is_available():
        pytest.skip("comfy-kitchen has no kernel for this GPU")
    q, k, v = normal(3, 1, 4, rows, dim)
    with gpu.running():
        out, again = ck.int8_attention(q, k, v), ck.int8_attention(q, k, v)
    exact = scaled_dot_product_attention(q.float(), k.float(), v.float())
    assert same_bits(out, again)
    assert nrmse(out, exact) <= nrmse(peer.int8_attention(q, k, v), exact)


@pytest.mark.parametrize("rows", [3700, 37000])
@pytest.mark.parametrize("options", [{}, {"token_aug": 256}, {"topk_ratio": 0.1, "sink_q": [0, 2]}], ids=str)
def test_the_plan_is_the_peak(rows, options, gpu):
    fused = normal(rows, 3 * 4 * 128)
    q, k, v = fused.view(1, rows, 3, 4, 128).unbind(2)
    freqs, weights = normal(rows, 48, 2, 2).float(), (normal(128), normal(128))
    planned = ck.sol_attn_plan(1, rows, 4, options.get("token_aug", 0))["total"] + q.nbytes
    with gpu.running():
        _, kmean, vscale = ck.sol_attn_chunked([fused], rows, 4, freqs, weights, **options)
        assert peak_bytes(lambda: ck.sol_attn(q, k, v, **options)) == planned
        chunked = peak_bytes(
            lambda: ck.sol_attn_chunked([fused], rows, 4, freqs, weights, kmean, vscale, **options)
        )
    assert chunked == planned + kmean.nbytes + vscale.nbytes


def test_memory_returns_after_a_hundred_shapes(gpu):
    x = normal(1, 1000, 2, 64)
    ck.sol_attn(x, x, x), ck.int8_attention(x, x, x)
    before = torch.cuda.memory_allocated()
    for rows in range(1, 1000, 10):
        ck.sol_attn(*[x[:, :rows]] * 3, token_aug=64), ck.int8_attention(*heads_first(*[x[:, :rows]] * 3))
    assert torch.cuda.memory_allocated() == before


def test_the_references_work_in_chunks(gpu):
    """All of the scores would take 48 GiB."""
    q, k, v = normal(3, 1, 32760, 12, 128)
    with ck.use_backend("eager"):
        assert peak_bytes(lambda: ck.sol_attn(q, k, v)) < 2**30
        assert peak_bytes(lambda: ck.int8_attention(*heads_first(q, k, v))) < 2**30


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (2, 35000)])
def test_more_than_65535_heads(batch, heads, gpu):
    q, k, v = normal(3, 1, 5, 1, 64).expand(3, batch, 5, heads, 64).contiguous()
    with gpu.running():
        outs = ck.sol_attn(q, k, v), ck.int8_attention(*heads_first(q, k, v)).transpose(1, 2)
    for out in outs:
        assert (out == out[:1, :, :1]).all()
        assert nrmse(out[-1:, :, -1:], reference(*(x[:1, :, :1] for x in (q, k, v)))) < 0.025


@large
@pytest.mark.parametrize("rows", [100000, 200064])
def test_a_fused_buffer_of_56_heads(rows, gpu):
    """Its last rows lie past 2^31 and 2^32 elements. A head's result depends on that head alone."""
    q, k, v = normal(1, rows, 3, 56, 128).unbind(2)
    last = [x[:, :, -1:].contiguous() for x in (q, k, v)]
    with gpu.running():
        assert same_bits(ck.sol_attn(q, k, v, 1.4)[:, :, -1:], ck.sol_attn(*last, 1.4))
        with_tokens = ck.sol_attn(q, k, v, 1.4, token_aug=256)[:, :, -1:]
        assert cosine(with_tokens, ck.sol_attn(*last, 1.4, token_aug=256)) > 0.99999
        out = ck.int8_attention(*heads_first(q[:, -300:], k, v))[:, -1:]
        assert same_bits(out, ck.int8_attention(*heads_first(last[0][:, -300:], *last[1:])))
    exact = scaled_dot_product_attention(*(x.float() for x in heads_first(last[0][:, -300:], *last[1:])))
    assert nrmse(out, exact) < 0.02


@large
def test_299521_keys_of_56_heads(gpu):
    """The quantized keys alone pass 2^31 bytes."""
    q, k, v = (normal(1, 299521, 56, 128) for _ in "qkv")
    last = [x[:, :, -1:].contiguous() for x in (q, k, v)]
    with gpu.running():
        assert same_bits(ck.sol_attn(q, k, v, 1.4)[:, :, -1:], ck.sol_attn(*last, 1.4))
        tail_end = ck.sol_attn(q[:, -257:], k, v, q_offset=299264)[:, :, -1:]
        many_keys = ck.int8_attention(*heads_first(q[:, -100:], k, v))[:, -1:]
        many_queries = ck.int8_attention(*heads_first(q, k[:, :100], v[:, :100]))[:, -1:]
    assert cosine(tail_end, reference(last[0][:, -257:], *last[1:], q_offset=299264)) > 0.9995
    q, k, v = (x.float() for x in heads_first(*last))
    assert nrmse(many_keys, scaled_dot_product_attention(q[:, :, -100:], k, v)) < 0.02
    assert nrmse(many_queries, scaled_dot_product_attention(q, k[:, :, :100], v[:, :, :100])) < 0.02


def test_key_order_replays_from_a_graph(gpu):
    q, k, v = normal(3, 1, 700, 2, 64)
    graph = torch.cuda.CUDAGraph()
    with gpu.running():
        ck.sol_attn(q, k, v, key_order_from=64)
        with torch.cuda.graph(graph):
            out = ck.sol_attn(q, k, v, key_order_from=64)
        k.normal_()
        graph.replay()
        assert same_bits(out, ck.sol_attn(q, k, v, key_order_from=64))
