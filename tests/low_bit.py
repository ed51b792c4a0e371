"""Weights in the low-bit formats, and their values as comfy-kitchen and the gguf package decode them."""

import torch

import kitchen_core as ck
from kitchen_core._ops.quant.packed_samples import random_packed
from kitchen_core._sdk import GGUF_TYPES

GGUF_IDS = {block.name: number for number, block in GGUF_TYPES.items()}


def theirs(name, *args, **kwargs):
    import comfy_kitchen
    from comfy_kitchen.backends import eager

    with comfy_kitchen.use_backend("eager"):
        return (getattr(comfy_kitchen, name, None) or getattr(eager, name))(*args, **kwargs)


def reference(function, *args, **kwargs):
    with ck.use_backend("eager"):
        return function(*args, **kwargs)


def random_weight(packing, n, k, group=0):
    return random_packed(None, packing, n, k, group)


def gguf_values(blocks, ggml_type):
    import gguf

    return torch.from_numpy(
        gguf.dequantize(blocks.contiguous().numpy(), gguf.GGMLQuantizationType(ggml_type))
    )


def nibbles(data, signed=False):
    codes = torch.stack((data & 15, data >> 4 & 15), -1).flatten(-2).double()
    return codes - 16 * (codes > 7) if signed else codes


def grouped(scales, group):
    """(K / group, N) to (N, K)."""
    return scales.double().T.repeat_interleave(group, 1)


def levels(bits, n, k, group=16):
    """The arguments that describe a weight of W3A8 to W6A8."""
    data, _, steps, codebook, *_ = random_weight(f"w{bits}a8", n, k, group)
    return {
        "qdata": data,
        "s_rel": steps,
        "s_channel": torch.rand(n) / 500 + 1e-4,
        "codebook": codebook,
        "group_size": group,
    }
