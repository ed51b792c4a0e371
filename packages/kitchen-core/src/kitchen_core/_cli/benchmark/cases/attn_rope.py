"""RoPE, as the models call it. The matrices are rotations, so that working in place keeps the data finite."""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._base.bench_case import Case, normal


def _rotations(*shape: int) -> Tensor:
    angles = normal(*shape, dtype=torch.float32)
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


def _rope(
    name: str, layout: str, tokens: int, heads: int, channels: int, host: bool = False, **options: int
) -> Case:
    """`layout` is BHLD, BLHD, or "packed" for BLHD slices of one projection."""
    pairs = options.get("rot_dim", channels) // 2
    operands = 1 if "1" in name else 2

    def inputs() -> tuple[Any, ...]:
        freqs_cis = _rotations(1, tokens, 1, pairs)
        if layout == "packed":
            tensors = normal(1, tokens, 3, heads, channels).unbind(2)
        elif layout == "BLHD":
            tensors = normal(2, 1, tokens, heads, channels).unbind()
        else:
            tensors, freqs_cis = normal(2, 1, heads, tokens, channels).unbind(), freqs_cis.transpose(1, 2)
        scales = [1 + normal(channels) / 64 for _ in range(operands * name.startswith("rms"))]
        return *tensors[:operands], freqs_cis, *scales

    return Case(
        "host/rope" if host else "attn/rope",
        f"{name}-{layout}-T{tokens}-H{heads}-D{channels}",
        inputs,
        lambda library, *args: getattr(library, name)(*args, **options),
        bytes_moved=0 if host else tokens * (4 * operands * heads * channels + 16 * pairs),
        host=host,
    )


CASES = [
    _rope("rms_rope_split_half_", "packed", 38339, 56, 128, rot_dim=96),
    _rope("rms_rope_split_half_", "packed", 1797, 32, 64, rot_dim=48),
    _rope("rms_rope_split_half", "BLHD", 4352, 24, 128),
    _rope("rms_rope", "BHLD", 4608, 24, 128),
    _rope("apply_rope", "BHLD", 4608, 24, 128),
    _rope("apply_rope1", "BLHD", 32760, 40, 128),
    _rope("apply_rope_split_half1_", "BLHD", 32760, 12, 128),
    _rope("apply_rope", "BLHD", 16, 2, 128, host=True),
    _rope("rms_rope_split_half_", "packed", 16, 2, 128, host=True),
]
