"""Sol-Attn and its chunked producer."""

import torch

from cases import Case
from cases import attn_oracle as oracle
from kitchen_core import sol_attn, sol_attn_chunked, sol_key_order
from measures import nrmse

# Rounding Q, K, V and the weights to 8 bits costs about 0.015. A cosine of 0.9995 is 0.032.
TOLERANCE = 0.025


def expected(q, k, v, key_order_from=None, return_lse=False, **options):
    order = None if key_order_from is None else sol_key_order(q, k, key_order_from)
    return oracle.sparse(q, k, v, order=order, **options)


def _verify(result, q, **arguments):
    out, lse = result if arguments.get("return_lse") else (result, None)
    want, want_lse = expected(q, **arguments)
    live = oracle.live(q.shape[1], arguments.get("block_len"))
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    assert nrmse(out[:, live], want[:, live]) < TOLERANCE
    if lse is not None:
        assert (lse.shape, lse.dtype) == (want_lse.shape, torch.float32)
        assert (lse - want_lse)[..., live].square().mean().sqrt() < TOLERANCE


def _case(label, shape, dtype=torch.bfloat16, keys=None, contract=False, **options):
    def arguments():
        q, k, v = oracle.clustered(*shape, dtype, keys)
        return {"q": q, "k": k, "v": v} | {
            name: value() if callable(value) else value for name, value in options.items()
        }

    return Case(sol_attn, label, arguments, _verify, contract)


def _partly_masked(keys):
    mask = torch.ones(2, 1, 1, keys, dtype=torch.bool)
    mask[0, ..., 64:140], mask[1, ..., -3:] = False, False
    return mask


def _lengths():
    return torch.tensor([64, 1, 0, 37, 99, 20], dtype=torch.int32)


SOL_CASES = [
    _case("threshold", (2, 450, 2, 128), tau=0.5, return_lse=True),
    _case("fp16-D64", (1, 520, 1, 64), torch.float16, scale=-0.1),
    _case("fp32-D96", (1, 321, 2, 96), torch.float32, tau=0.0),
    _case("D256", (1, 300, 1, 256), return_lse=True),
    _case("D40", (1, 260, 2, 40)),
    _case("D3", (1, 260, 1, 3)),
    *(_case(f"T{rows}", (1, rows, 2, 64)) for rows in (1, 63, 65)),
    _case("sinks", (1, 448, 1, 64), sink_blocks=[5, 99], sink_q=(1, 2), tau=3.0),
    _case("no-tail", (1, 448, 1, 64), tail=False, return_lse=True),
    _case("top-k", (1, 700, 1, 64), topk_ratio=0.3, sink_blocks=[0, 2]),
    _case("top-k-of-many-blocks", (1, 70, 1, 64), keys=8400, topk_ratio=0.05, q_offset=4000),
    _case("q_offset", (2, 130, 1, 64), keys=600, q_offset=200, return_lse=True),
    _case("key_bias", (1, 400, 2, 64), key_bias=lambda: torch.randn(400).half(), return_lse=True),
    _case("masked", (2, 400, 1, 64), key_bias=lambda: _partly_masked(400), return_lse=True),
    _case("block_len", (1, 350, 2, 64), block_len=_lengths, tau=0.5),
    _case(
        "every-tensor", (2, 330, 1, 64), contract=True, block_len=_lengths, return_lse=True,
        key_bias=lambda: _partly_masked(330), coarse_gate=lambda: torch.randn(2, 330, 1, 64).bfloat16(),
    ),
    _case("token_aug", (1, 570, 2, 128), token_aug=64, return_lse=True),
    _case("token_aug-D96", (2, 192, 1, 96), keys=900, token_aug=256, key_bias=lambda: torch.rand(2, 900)),
    _case("token_aug-sinks", (2, 570, 2, 64), token_aug=192, sink_q=[3, 5], sink_blocks=[0, 1]),
    _case("last-query-sinks", (1, 300, 3, 64), sink_q=[4, 10**12], tau=2.0),
    _case("token_aug-D256", (1, 64, 1, 256), keys=500, token_aug=128),
    _case("token_aug-short", (1, 100, 1, 64), token_aug=192, tail=False),
]  # fmt: skip


def chunked_arguments(
    t=330, h=2, dim=64, rotated=48, dtype=torch.bfloat16, sizes=(128, 0, 192, 10), **options
):
    qkv = torch.stack(oracle.clustered(1, t, h, dim, dtype), 2).view(t, -1)
    angles = torch.arange(t)[:, None] * 1e-4 ** torch.linspace(0.3, 1, rotated // 2)
    freqs = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).view(1, t, 1, -1, 2, 2)
    weights = tuple((1 + torch.randn(dim) / 8).to(dtype) for _ in "qk")
    chunks = [chunk.clone() for chunk in qkv.split(sizes)]
    return {"qkv_chunks": chunks, "t": t, "h": h, "rope_freqs": freqs, "qk_norm_weights": weights, **options}


def verify_chunked(
    result,
    qkv_chunks,
    t,
    h,
    rope_freqs,
    qk_norm_weights,
    kmean=None,
    vscale=None,
    rope_split_half=True,
    **options,
):
    out, next_mean, next_scale = result
    q, k, v = oracle.normed_and_rotated(
        qkv_chunks, t, h, rope_freqs, qk_norm_weights, split_half=rope_split_half
    )
    live = oracle.live(t, options.get("block_len"))
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert nrmse(out[:, live], oracle.sparse(q, k, v, **options)[0][:, live]) < TOLERANCE
    assert nrmse(next_mean, k[0, live].double().mean(0)) < 1e-3
    assert nrmse(next_scale, 1.1 * v[0, live].double().abs().amax(0) / 127) < 1e-6


def _chunked(label, contract=False, **options):
    def arguments():
        return chunked_arguments(
            **{name: value() if callable(value) else value for name, value in options.items()}
        )

    return Case(sol_attn_chunked, label, arguments, verify_chunked, contract)


CASES = [
    *SOL_CASES,
    _chunked("measured", contract=True, h=1),
    _chunked("fp16-interleaved", dim=128, rotated=128, h=1, dtype=torch.float16, rope_split_half=False),
    _chunked("short", t=70, sizes=(70,), dim=96),
    _chunked("block_len", block_len=_lengths, coarse_gate=lambda: torch.randn(1, 330, 2, 64), topk_ratio=0.3),
    # The exact branch would be off by e^(q . kmean / 8), about e^1, against the tail.
    _chunked(
        "stale", t=520, sizes=(520,), token_aug=64,
        kmean=lambda: torch.randn(2, 64), vscale=lambda: torch.full((2, 64), 0.06),
    ),
    _chunked("order", order=lambda: torch.rand(1, 2, 330).argsort().int(), tau=9.0),
]  # fmt: skip
