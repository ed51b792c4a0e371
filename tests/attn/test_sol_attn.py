"""Sol-Attn beyond the table of cases: the reference's exactness, tokens, orders and chunks."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kitchen_core as ck
from cases import attn_oracle as oracle
from cases.attn_sol import SOL_CASES, TOLERANCE, chunked_arguments, expected, verify_chunked
from kitchen_core._ops.common import chunks
from measures import nrmse, same_bits


def dense(q, k, v):
    return oracle.dense(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


@pytest.mark.parametrize("case", SOL_CASES, ids=lambda case: case.label)
def test_the_reference_in_small_chunks_is_exact(case, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 1)
    arguments = case.arguments() | {"return_lse": True}
    arguments |= {name: arguments[name].float() for name in "qkv"}
    out, lse = ck.sol_attn(**arguments)
    want, want_lse = expected(**arguments)
    live = oracle.live(out.shape[1], arguments.get("block_len"))
    assert nrmse(out[:, live], want[:, live]) < 1e-5
    assert nrmse(lse[..., live], want_lse[..., live]) < 1e-5


@given(
    rows=st.integers(1, 400),
    more_keys=st.integers(0, 300),
    tau=st.floats(-1, 2),
    topk_ratio=st.sampled_from([0.0, 0.2, 0.7]),
    sinks=st.lists(st.integers(0, 8), min_size=2, max_size=2).map(sorted),
    tail=st.booleans(),
)
def test_the_reference_agrees_with_comfy_kitchen(rows, more_keys, **options):
    peer = pytest.importorskip("comfy_kitchen")
    q, k, v = oracle.clustered(1, rows, 2, 128, torch.float32, rows + more_keys)
    options |= {"sink_blocks": options.pop("sinks"), "q_offset": more_keys // 2}
    assert nrmse(ck.sol_attn(q, k, v, **options), peer.sol_attn(q, k, v, **options)) < 1e-5


def test_top_k_keeps_all_ties(backend):
    q, k, v = oracle.clustered(1, 64, 1, 64, keys=640)
    assert (
        nrmse(backend.run(ck.sol_attn, q * 0, k, v, topk_ratio=0.1, tail=False), dense(q * 0, k, v))
        < TOLERANCE
    )


def test_token_aug_finds_planted_keys(backend):
    """Each far block holds a few keys that every query scores highly, which its mean hides."""
    q, k, v = (torch.randn(1, rows, 1, 64) / 2 for rows in (128, 1536, 1536))
    q[..., 0] += 4
    k[0, 5::8, 0, 0] += torch.linspace(6, 14, 192)[torch.randperm(192)]
    errors = [
        nrmse(backend.run(ck.sol_attn, q, k, v, 2.0, token_aug=n), dense(q, k, v)) for n in (0, 64, 256)
    ]
    assert errors[1] < errors[0] / 2
    assert errors[2] < errors[1] / 2


def interleaved_clusters(rows=650, heads=2):
    kinds = torch.randn(5, heads, 64)[torch.randint(5, (rows,))]
    return ((kinds + torch.randn(1, rows, heads, 64) / 3).bfloat16() for _ in "qkv")


@pytest.mark.parametrize(("rows", "start"), [(650, 128), (130, 128), (65, 0)])
def test_the_key_order_is_a_permutation_that_leaves_the_start_alone(rows, start):
    q, k, _ = interleaved_clusters(rows)
    k[0, -1, 0], q[0, -1, 1] = torch.nan, torch.inf
    order = ck.sol_key_order(q, k, start)
    assert order.dtype == torch.int32
    assert (order.sort().values == torch.arange(rows)).all()
    assert (order[..., :start] == torch.arange(start)).all()


@pytest.mark.parametrize("tail", [True, False])
def test_key_order_from(tail, backend):
    q, k, v = interleaved_clusters()
    # The order depends on rounding, so it is taken from the same device.
    order = ck.sol_key_order(*backend.place((q, k)), 64).cpu()
    out, lse = backend.run(
        ck.sol_attn, q, k, v, tail=tail, sink_blocks=[0, 1], key_order_from=64, return_lse=True
    )
    want, want_lse = oracle.sparse(q, k, v, order=order, tail=tail, sink_blocks=[0, 1])
    assert nrmse(out, want) < TOLERANCE
    assert (lse - want_lse).abs().mean() < TOLERANCE


def test_ordering_similar_keys_lowers_the_error():
    q, k, v = interleaved_clusters(2048)
    plain, ordered = (
        nrmse(ck.sol_attn(q, k, v, key_order_from=start), dense(q, k, v)) for start in (None, 0)
    )
    assert ordered < plain / 4


def test_chunks_with_key_order_from(backend):
    arguments = chunked_arguments(h=1)
    out, _, _ = backend.run(ck.sol_attn_chunked, **arguments, key_order_from=64, tau=-100.0)
    assert nrmse(out, dense(*oracle.normed_and_rotated(*arguments.values()))) < 1.5 * TOLERANCE


def test_a_producer_runs_twice_without_statistics_and_once_with_them(backend):
    arguments = chunked_arguments(h=1)
    placed = dict(backend.place(arguments))
    pieces, made, passes = placed.pop("qkv_chunks"), [], []

    def produce():
        passes.append(1)
        for piece in pieces:
            assert not backend.is_kernel or all(chunk() is None for chunk in made), (
                "an earlier chunk is still held"
            )
            held = [piece.clone()]
            made.append(weakref.ref(held[0]))
            yield held.pop()

    first = backend.run(ck.sol_attn_chunked, produce, **placed)
    verify_chunked(first, **arguments)
    assert len(passes) == (2 if backend.is_kernel else 1)
    passes.clear()
    second = backend.run(ck.sol_attn_chunked, produce(), **placed, kmean=first[1], vscale=first[2])
    assert len(passes) == 1
    assert all(map(same_bits, second, first))


def test_a_stale_value_scale_does_not_clip(backend):
    arguments = chunked_arguments(
        t=64, h=1, sizes=(64,), kmean=torch.zeros(1, 64), vscale=torch.full((1, 64), 1 / 127)
    )
    arguments["qkv_chunks"][0][:, 128:] = 3
    out, _, vscale = backend.run(ck.sol_attn_chunked, **arguments)
    assert (out == 3).all()
    assert vscale == pytest.approx(torch.full((1, 64), 3.3 / 127))


def test_a_nan_in_a_chunk_shows_despite_clean_statistics(backend):
    arguments = chunked_arguments(t=130, sizes=(130,), kmean=torch.zeros(2, 64), vscale=torch.ones(2, 64))
    parts = arguments["qkv_chunks"][0].view(130, 3, 2, 64)
    parts[7, 1, 0, 0] = parts[7, 2, 1, 9] = torch.nan
    finite = backend.run(ck.sol_attn_chunked, **arguments)[0].isfinite()
    assert not finite[:, :, 0].any()
    assert torch.equal(finite[0, :, 1], (torch.arange(64) != 9).expand(130, -1))


def test_more_admitted_keys_than_a_block_of_threads_can_queue(kernel_backend):
    """Each of 17 pairs admits all 256 keys of the last four blocks: 4352 from one stretch of keys."""
    q, k, v = (torch.randn(1, rows, 1, 64) / 4 for rows in (2176, 2560, 2560))
    q[..., 0] += 4
    k[:, -256:, :, 0] += 20
    out = kernel_backend.run(ck.sol_attn, q, k, v, 100.0, token_aug=256, tail=False)
    assert nrmse(out, dense(q, k, v)) < TOLERANCE


@given(data=st.data())
def test_any_mix_of_options_agrees_with_the_reference(data, kernel_backend):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    batch, rows = pick(1, 2), data.draw(st.integers(1, 450))
    keys = rows + pick(0, 0, 1, 200)
    q, k, v = oracle.clustered(
        batch, rows, pick(1, 2), pick(24, 64, 96), pick(torch.float16, torch.float32), keys
    )
    ends = st.lists(st.integers(0, 6), min_size=2, max_size=2).map(sorted)
    options = {
        "tau": pick(-0.5, 1.0),
        "topk_ratio": pick(0.0, 0.4),
        "tail": pick(True, False),
        "sink_blocks": data.draw(st.none() | ends),
        "sink_q": data.draw(st.none() | ends),
        "q_offset": (keys - rows) // pick(1, 3),
        "key_bias": [None, torch.rand(batch, keys), torch.rand(keys) > 0.004][pick(0, 1, 2)],
        "token_aug": pick(0, 256),
    }
    if keys == rows and pick(False, True):
        options["block_len"] = torch.randint(70, (-(-rows // 64),), dtype=torch.int32)
        options["coarse_gate"] = torch.randn_like(q)
    live = oracle.live(rows, options.get("block_len"))
    out = kernel_backend.run(ck.sol_attn, q, k, v, **options)
    with ck.use_backend("eager"):
        assert nrmse(out[:, live], ck.sol_attn(q, k, v, **options)[:, live]) < TOLERANCE
