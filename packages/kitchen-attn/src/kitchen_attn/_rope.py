"""Runs the RoPE kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._ops.rope import fitted
from kitchen_core._plugin import DTYPE_CODES, Gpu, Kernel

# The wide kernels give a lane two runs of 8 channels, and take a norm within one wave.
_SLOT_CHANNELS = 16
_WIDEST_NORM = 32 * _SLOT_CHANNELS


class _Operand(NamedTuple):
    x: Tensor
    out: Tensor
    scale: Tensor | None


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _readable(tensor: Tensor, inner: tuple[int, ...], alignment: int) -> bool:
    """Whether the strides after the three leading ones are `inner`, and every row is aligned."""
    strides = tensor.stride()
    steps = (strides[0] | strides[1] | strides[2]) * tensor.element_size()
    return strides[3:] == inner and (tensor.data_ptr() | steps) % alignment == 0


def _head_axis(shape: torch.Size, freqs_cis: Tensor) -> int:
    """The longest axis along which the matrices repeat, or -1."""
    extents, strides = freqs_cis.shape, freqs_cis.stride()
    shared = [axis for axis in (2, 1, 0) if extents[axis] == 1 or strides[axis] == 0]
    return max(shared, key=shape.__getitem__, default=-1)


def _launch(gpu: Gpu, operands: list[_Operand], freqs_cis: Tensor, epsilon: float, split_half: bool) -> None:
    """One launch, for one or two 4-D operands that differ at most along the head axis."""
    first = operands[0].x
    channels = first.shape[3]
    wide = (channels | 2 * freqs_cis.shape[3]) % _SLOT_CHANNELS == 0 and (
        channels <= _WIDEST_NORM or all(operand.scale is None for operand in operands)
    )
    if not _readable(freqs_cis, (4, 2, 1), 16 if wide else 4 * freqs_cis.element_size()):
        freqs_cis = _fresh(freqs_cis)
    described: list[Any] = [None, None]
    staged = []
    for index, (x, out, scale) in enumerate(operands):
        if not _readable(x, (1,), 16 if wide else 1):
            if out is x:
                x = out = _fresh(x)
                staged.append((operands[index].out, out))
            else:
                x = out.copy_(x)
        if scale is not None and (scale.stride(0) != 1 or scale.data_ptr() % 16):
            scale = _fresh(scale)
        scale_code = 0 if scale is None else DTYPE_CODES[scale.dtype]
        described[index] = (x, x.shape, x.stride(), out, out.stride(), scale, scale_code)
    gpu.launch(
        "rope", *described, DTYPE_CODES[first.dtype], freqs_cis, freqs_cis.stride(), freqs_cis.shape,
        DTYPE_CODES[freqs_cis.dtype], _head_axis(first.shape, freqs_cis), wide, split_half, epsilon,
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
        operand = _Operand(part, part if out is x else out[index], scale)
        _run_alone(gpu, operand, freqs_cis[index], epsilon, split_half)


def _share_a_launch(q: Tensor, k: Tensor, freqs_cis: Tensor) -> bool:
    shape, k_shape = q.shape, k.shape
    if len(shape) != 4 or len(k_shape) != 4 or q.dtype != k.dtype or not (q.numel() and k.numel()):
        return False
    if shape == k_shape:
        return True
    differing = [axis for axis in range(4) if shape[axis] != k_shape[axis]]
    freqs_cis = fitted(freqs_cis, q)
    # Only an axis of length 1 keeps its place as the head axis when the matrices are copied.
    return differing == [_head_axis(shape, freqs_cis)] and 0 not in freqs_cis.stride()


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
    operands = [_Operand(q, outputs[0] if outputs else q, q_scale)]
    if k is not None:
        operands.append(_Operand(k, outputs[1] if outputs else k, k_scale))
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
    _run_alone(gpu, _Operand(x, out, scale), freqs_cis, epsilon, split_half)


ROPE_KERNELS = [
    Kernel("rope", "rope", run_pair),
    Kernel("rope_", "rope", run_pair),
    Kernel("rope1", "rope", _run_one),
]
