"""Forms of an argument that every backend must take alike."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import kitchen_core as ck
from measures import same_bits


def half(*shape):
    return torch.randn(shape).half()


def layer():
    return half(3, 64), torch.randint(-127, 128, (8, 64), dtype=torch.int8), torch.rand(8) / 127


def rope():
    return half(1, 1, 3, 32), half(1, 1, 3, 32), torch.randn(1, 1, 3, 8, 2, 2), half(32)


def volume():
    return half(1, 8, 1, 3, 3).contiguous(memory_format=torch.channels_last_3d)


def chunked(chunk, freqs, weights, **numbers):
    return ck.sol_attn_chunked([chunk], rope_freqs=freqs, qk_norm_weights=weights, **numbers)


# (function, its tensors, its numbers). Every float here is exact in fp32.
CALLS = [
    (ck.quantize_int8_rowwise, lambda: [half(3, 64)], {"stochastic_rounding": 3}),
    (ck.quantize_int8_tensorwise, lambda: [half(3, 64)], {"scale": 0.25, "stochastic_rounding": 3}),
    (ck.quantize_int8_convrot_weight, lambda: [half(3, 64)], {"group_size": 16, "stochastic_rounding": 3}),
    (ck.quantize_and_rotate_rowwise, lambda: [half(3, 64), half(16, 16)], {"group_size": 16}),
    (ck.dequantize_int8_convrot_weight, lambda: layer()[1:], {"group_size": 16}),
    (ck.int8_linear, layer, {"convrot": True, "convrot_groupsize": 16}),
    (ck.adaln, lambda: half(3, 2, 64), {"eps": 0.25}),
    (ck.rms_rope_split_half, rope, {"epsilon": 0.25, "rot_dim": 16}),
    (ck.rms_rope_split_half_, rope, {"epsilon": 0.25, "rot_dim": 16}),
    (ck.group_norm_stats3d, lambda: [volume()], {"num_groups": 2, "eps": 0.25}),
    (ck.group_norm_silu_pad3d, lambda: [volume(), half(8)], {"num_groups": 2, "eps": 0.25, "pad": [1] * 5}),
    (ck.rms_norm_silu_pad3d, lambda: [volume()], {"eps": 0.25, "pad": (1,) * 5}),
    (ck.fp16_conv3d, lambda: [volume(), half(8, 8, 1, 3, 3)], {"stride": 2, "padding": ((2, 0), 1, 1)}),
    (ck.int8_attention, lambda: half(3, 1, 1, 5, 64), {"scale": 0.25}),
    (
        ck.sol_attn,
        lambda: half(3, 1, 70, 1, 64),
        {"tau": 0.5, "sink_blocks": [0, 1], "topk_ratio": 0.5, "token_aug": 64, "q_offset": 0},
    ),
    (ck.sol_attn, lambda: half(3, 1, 70, 1, 64), {"key_order_from": 64}),
    (chunked, lambda: [half(5, 192), half(5, 32, 2, 2), half(2, 64)], {"t": 5, "h": 1, "rope_eps": 0.25}),
]


@pytest.mark.parametrize(
    ("function", "tensors", "numbers"),
    [pytest.param(*call, id=call[0].__name__) for call in CALLS],
)
def test_numpy_numbers_act_as_pythons(backend, function, tensors, numbers):
    kinds = {bool: np.bool_, int: np.int64, float: np.float32}
    inputs = tensors()
    actual, expected = (
        backend.run(function, *map(torch.clone, inputs), **options)
        for options in (tree_map(lambda number: kinds[type(number)](number), numbers), numbers)
    )
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert same_bits(a, b)


def test_the_plan_takes_numpy_numbers():
    sizes = (1, 100000, 56, 256, 100000, 128)
    assert ck.sol_attn_plan(*np.array(sizes, dtype=np.int32)) == ck.sol_attn_plan(*sizes)


def test_an_epsilon_without_a_norm(backend):
    x, *weight = layer()
    assert same_bits(
        backend.run(ck.int8_linear, x, *weight, input_act_eps=None), backend.run(ck.int8_linear, x, *weight)
    )


@pytest.mark.parametrize(
    ("make", "overwrite"),
    [
        (lambda: half(1, 1, 3, 16), lambda x: ck.apply_rope1_(x, x.new_ones(8, 2, 2))),
        (volume, lambda out: ck.rms_norm_silu_pad3d(torch.ones_like(out), out=out)),
    ],
    ids=["in place", "out"],
)
def test_autograd_notices_that_a_saved_tensor_was_overwritten(backend, make, overwrite):
    saved = backend.place(make())
    loss = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    with backend.running():
        overwrite(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
