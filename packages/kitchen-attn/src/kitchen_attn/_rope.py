"""Runs the RoPE kernels."""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._ops.attn.rope import fitted
from kitchen_core._sdk import DTYPE_CODES, Gpu, Kernel

# The wide kernels give a lane two runs of 8 channels, and take a norm within one wave.
_SLOT_CHANNELS = 16
_WIDEST_NORM = 32 * _SLOT_CHANNELS


# x, the tensor that takes its result, and the scale.
_Operand = tuple[Tensor, Tensor, Tensor | None]
_ABSENT = (None, (0,) * 4, (0,) * 4, None, (0,) * 4, None, 0)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _readable(tensor: Tensor, inner: tuple[int, ...], alignment: int) -> bool:
    """Whether the strides after the three leading ones are `inner`, and every row is aligned."""
    strides = tensor.stride()
    steps = (strides[0] | strides[1] | strides[2]) * tensor.element_size()
    return strides[3:] == inner and (tensor.data_ptr() | steps) % alignment == 0


def _launch(gpu: Gpu, operands: list[_Operand], freqs_cis: Tensor, epsilon: float, split_half: bool) -> None:
    """One launch, for one or two 4-D operands that differ along one axis at most."""
    first, freqs_shape = operands[0][0], freqs_cis.shape
    channels = first.shape[3]
    wide = (channels | 2 * freqs_shape[3]) % _SLOT_CHANNELS == 0 and (
        channels <= _WIDEST_NORM or all(scale is None for _, _, scale in operands)
    )
    if not _readable(freqs_cis, (4, 2, 1), 16 if wide else 4 * freqs_cis.element_size()):
        freqs_cis = _fresh(freqs_cis)
    described: list[Any] = [_ABSENT, _ABSENT]
    staged = []
    for index, (given, out, scale) in enumerate(operands):
        x = given if _readable(given, (1,), 16 if wide else 1) else _fresh(given)
        if out is given and x is not given:
            staged.append((out, x))
            out = x
        if scale is not None and (scale.data_ptr() % 16 or not scale.is_contiguous()):
            scale = _fresh(scale)
        scale_code = 0 if scale is None else DTYPE_CODES[scale.dtype]
        described[index] = (x, x.shape, x.stride(), out, out.stride(), scale, scale_code)
    gpu.launch(
        "rope", *described[0], *described[1], DTYPE_CODES[first.dtype], freqs_cis, freqs_cis.stride(),
        freqs_shape, DTYPE_CODES[freqs_cis.dtype], wide, split_half, epsilon,
    )  # fmt: skip
    for destination, result in staged:
        destination.copy_(result)


def _run_alone(gpu: Gpu, operand: _Operand, freqs_cis: Tensor, epsilon: float, split_half: bool) -> None:
    x, out, scale = operand
    if x.numel() == 0:
        return
    freqs_cis = fitted(freqs_cis, x)
    if x.ndim == 4:
        _launch(gpu, [operand], freqs_cis, epsilon, split_half)
        return
    if x.ndim < 4:
        indices: list[tuple[Any, ...]] = [(None,)]
    else:
        axis = min(range(x.ndim - 1), key=x.size)
        indices = [(*[slice(None)] * axis, i) for i in range(x.shape[axis])]
        freqs_cis = freqs_cis.expand(*freqs_cis.shape[:axis], x.shape[axis], *freqs_cis.shape[axis + 1 :])
    for index in indices:
        part = x[index]
        operand = (part, part if out is x else out[index], scale)
        _run_alone(gpu, operand, freqs_cis[index], epsilon, split_half)


def _share_a_launch(q: Tensor, k: Tensor, freqs_cis: Tensor) -> bool:
    shape, k_shape = q.shape, k.shape
    if len(shape) != 4 or len(k_shape) != 4 or q.dtype != k.dtype or not (q.numel() and k.numel()):
        return False
    if shape == k_shape:
        return True
    differing = [axis for axis in range(4) if shape[axis] != k_shape[axis]]
    # Only the heads may differ: an axis along which the matrices repeat.
    return len(differing) == 1 and freqs_cis.ndim == 6 and freqs_cis.shape[differing[0]] == 1


def run_pair(
    gpu: Gpu,
    outputs: tuple[Tensor, Tensor] | None,
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    epsilon: float,
    _rot_dim: int,
    split_half: bool,
) -> None:
    operands = [(q, outputs[0] if outputs else q, q_scale)]
    if k is not None:
        operands.append((k, outputs[1] if outputs else k, k_scale))
        if _share_a_launch(q, k, freqs_cis):
            _launch(gpu, operands, fitted(freqs_cis, q), epsilon, split_half)
            return
    for operand in operands:
        _run_alone(gpu, operand, freqs_cis, epsilon, split_half)


def _run_one(
    gpu: Gpu,
    out: Tensor,
    x: Tensor,
    freqs_cis: Tensor,
    scale: Tensor | None,
    epsilon: float,
    _rot_dim: int,
    split_half: bool,
) -> None:
    _run_alone(gpu, (x, out, scale), freqs_cis, epsilon, split_half)


KERNELS = [
    Kernel(op="rope", family="rope", run=run_pair, replayable=True),
    Kernel(op="rope_", family="rope", run=run_pair),
    Kernel(op="rope1", family="rope", run=_run_one, replayable=True),
]
