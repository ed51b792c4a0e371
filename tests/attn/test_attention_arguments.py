"""Refusals, which are the same on every backend, and the questions that a program can ask."""

import dataclasses
import gc
import math
import weakref

import pytest
import torch

import kitchen_core as ck
import simulator
from cases.attn_sol import chunked_arguments

X = torch.zeros(1, 130, 2, 64)
LONGER = torch.zeros(1, 200, 2, 64)
LENGTHS = torch.ones(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X[0]}, r"q is of shape \(130, 2, 64\); it must be 4-dim"),
        ({"q": X.long()}, "q is of dtype torch.int64"),
        ({"q": X[:, :0]}, "T and D at least 1"),
        ({"k": X.half()}, "k is of dtype torch.float16; it must be of dtype torch.float32"),
        ({"k": X[:, :64]}, "with Tk at least 130"),
        ({"k": X[:, :, :1]}, r"k is of shape \(1, 130, 1, 64\)"),
        ({"v": LONGER}, r"v is of shape \(1, 200, 2, 64\)"),
        ({"v": X.to("meta")}, "v is on meta"),
        ({"tau": math.nan}, "tau is nan"),
        ({"scale": math.inf}, "scale is inf"),
        ({"sink_blocks": [2, 1]}, r"sink_blocks is \[2, 1\]"),
        ({"sink_q": [-1, 1]}, "sink_q is"),
        ({"sink_q": [1]}, "sink_q is"),
        ({"key_bias": torch.ones(130, dtype=torch.int64)}, "key_bias is of dtype torch.int64.*torch.bool"),
        ({"key_bias": torch.ones(1, 2, 1, 130)}, r"key_bias is of shape \(1, 2, 1, 130\)"),
        ({"topk_ratio": 1.0}, r"topk_ratio is 1.0; it must be in \[0, 1\)"),
        ({"topk_ratio": math.nan}, "topk_ratio is nan"),
        ({"token_aug": 100}, "token_aug is 100; it must be 0, 64, 128, 192 or 256"),
        ({"q_offset": 1}, r"q_offset is 1; it must be an integer in \[0, 0\]"),
        ({"block_len": LENGTHS.long()}, "block_len is of dtype torch.int64"),
        ({"block_len": LENGTHS[:2]}, r"block_len is of shape \(2,\)"),
        (
            {"block_len": LENGTHS, "k": LONGER, "v": LONGER},
            "block_len is given with 130 queries and 200 keys",
        ),
        ({"coarse_gate": X[..., :1]}, "coarse_gate is of shape"),
        ({"key_order_from": 32}, "key_order_from is 32; it must be a multiple of 64"),
        ({"key_order_from": 0, "token_aug": 64}, "token_aug is given with key_order_from"),
        ({"key_order_from": 0, "k": LONGER, "v": LONGER}, "key_order_from is given with 130 queries"),
        (
            dict.fromkeys("kv", X[:, :1].expand(1, 2**22, 2, 64)),
            "number of keys is 4194304; it must be at most",
        ),
    ],
)
def test_sol_attn_refuses(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^sol_attn: .*{message}"):
        ck.sol_attn(**{"q": X, "k": X, "v": X} | changes)


@pytest.mark.parametrize("function", [ck.int8_attention, ck.prequantize_int8_attention])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X.double()}, "q is of dtype torch.float64"),
        ({"q": X[:, :, :0]}, "no empty axis"),
        (dict.fromkeys("qkv", torch.zeros(1, 1, 1, 257)), "D at most 256"),
        ({"k": X[:, :3]}, "Hkv a divisor of 130"),
        ({"k": X[:, :, :0]}, "Lk at least 1"),
        ({"v": X[..., :32]}, "v is of shape"),
        ({"scale": math.nan}, "scale is nan"),
        ({"attn_mask": torch.ones(2, 2, dtype=torch.uint8)}, "attn_mask is of dtype torch.uint8.*torch.bool"),
        ({"attn_mask": torch.ones(3)}, r"broadcastable to \(1, 130, 2, 2\)"),
    ],
)
def test_int8_attention_refuses(function, changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^{function.__name__}: .*{message}"):
        function(**{"q": X, "k": X, "v": X} | changes)


@pytest.mark.parametrize("wrap", [list, lambda chunks: lambda: iter(chunks)], ids=["list", "callable"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunks: chunks[:-1], "rows in qkv_chunks is 320; it must be t = 330"),
        (lambda chunks: [], "rows in qkv_chunks is 0"),
        (lambda chunks: [chunks[0], *chunks], "rows in qkv_chunks is at least 448"),
        (lambda chunks: chunks[::-1], "first row is 10; it must be a multiple of 64"),
        (lambda chunks: [chunks[0], chunks[2].half()], "a chunk is of dtype torch.float16"),
        (lambda chunks: [chunks[0][:, :64]], "a chunk is 64 wide"),
    ],
)
def test_sol_attn_chunked_refuses_bad_chunks(wrap, change, message):
    arguments = chunked_arguments()
    with pytest.raises(ck.ArgumentError, match=f"^sol_attn_chunked: .*{message}"):
        ck.sol_attn_chunked(**arguments | {"qkv_chunks": wrap(change(arguments["qkv_chunks"]))})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qkv_chunks": X}, "qkv_chunks is of type Tensor"),
        ({"h": 0}, "h is 0"),
        ({"rope_freqs": torch.zeros(329, 24, 2, 2)}, "with 330 entries"),
        ({"rope_freqs": torch.zeros(330, 33, 2, 2)}, "0 < R <= 64"),
        ({"qk_norm_weights": [torch.ones(64)]}, "two tensors"),
        ({"kmean": torch.zeros(64)}, "kmean is of shape"),
        ({"order": torch.zeros(1, 2, 330, dtype=torch.int32)}, "order is not a permutation"),
        ({"key_order_from": 64, "token_aug": 64}, "token_aug is given with key_order_from"),
    ],
)
def test_sol_attn_chunked_refuses(changes, message):
    with pytest.raises(ck.ArgumentError, match=f"^sol_attn_chunked: .*{message}"):
        ck.sol_attn_chunked(**chunked_arguments() | changes)


def test_only_a_true_prequantized_object_is_taken():
    quantized = ck.prequantize_int8_attention(X, X, X)
    with pytest.raises(TypeError, match="quantized is of type tuple"):
        ck.int8_attention_from_prequantized((X, X, X))
    with pytest.raises(ck.ArgumentError, match=r"quantized\.k is of shape"):
        ck.int8_attention_from_prequantized(dataclasses.replace(quantized, key_len=65))
    with pytest.raises(dataclasses.FrozenInstanceError):
        quantized.key_len = 65


def test_prequantizing_lets_the_inputs_go():
    x = torch.randn(1, 1, 64, 64)
    alive = weakref.ref(x)
    quantized = ck.prequantize_int8_attention(x, x, x)
    del x
    gc.collect()
    assert alive() is None
    assert ck.int8_attention_from_prequantized(quantized).shape == (1, 1, 64, 64)


def test_no_heads_give_an_empty_result(backend):
    assert backend.run(ck.sol_attn, *[X[:, :, :0]] * 3).shape == (1, 130, 0, 64)


def test_a_wide_head_falls_back_with_the_reason(kernel_backend, monkeypatch):
    x = torch.ones(1, 3, 1, 384, device=kernel_backend.device)
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    assert not ck.sol_attn_is_available(head_dim=384)
    with pytest.warns(ck.FallbackWarning, match="the head size is 384, above 256"):
        assert torch.equal(ck.sol_attn(x, x, x), x)
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    with pytest.raises(ck.NoCapableBackendError, match="384"):
        ck.sol_attn(x, x, x)


@pytest.mark.parametrize("is_available", [ck.sol_attn_is_available, ck.int8_attention_is_available])
def test_availability_is_per_device(is_available, simulated):
    with simulator.simulate("gfx90c", simulated.name):
        assert [is_available(device) for device in (None, 0, 1, "cuda:1", 2)] == [
            False,
            False,
            True,
            True,
            False,
        ]


def test_the_cpu_has_no_kernels():
    assert not ck.sol_attn_is_available("cpu")
    assert not ck.int8_attention_is_available(torch.device("cpu"))
