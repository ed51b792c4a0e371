"""Rotary position embedding, with or without an RMS norm before it. rope_api.py has the public functions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.checks import refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import draws, forms
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.overlap import check_writable


def rotated(x: Tensor, freqs_cis: Tensor, scale: Tensor | None, epsilon: float, split_half: bool) -> Tensor:
    """The result in fp32, for any part of x. `freqs_cis` (..., R/2, 2, 2) broadcasts against that part."""
    values = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if scale is not None:
        mean_square = values.square().mean(-1, keepdim=True)
        # The difference turns an infinite sum into NaN, where the root alone would give plausible zeros.
        values.mul_((mean_square + epsilon).rsqrt() + (mean_square - mean_square)).mul_(scale.float())
    pairs, f = freqs_cis.shape[-3], freqs_cis.float()
    if split_half:
        a, b = values[..., :pairs], values[..., pairs : 2 * pairs]
    else:
        a, b = values[..., 0 : 2 * pairs : 2], values[..., 1 : 2 * pairs : 2]
    first = f[..., 0, 0] * a + f[..., 0, 1] * b
    b.mul_(f[..., 1, 1]).add_(f[..., 1, 0] * a)
    a.copy_(first)
    return values


def fitted(freqs_cis: Tensor, x: Tensor) -> Tensor:
    """A checked `freqs_cis` with one leading axis for each of x's, cut to x's length."""
    if freqs_cis.ndim != x.ndim + 2:
        return freqs_cis[(None,) * (x.ndim + 2 - freqs_cis.ndim)]
    if x.ndim == 4 and freqs_cis.shape[2] > x.shape[2]:
        return freqs_cis[:, :, : x.shape[2]]
    return freqs_cis


def _fill(out: Tensor, x: Tensor, freqs_cis: Tensor, *options: Any) -> None:
    if x.numel() == 0:
        return
    out, x, freqs_cis = out[None], x[None], fitted(freqs_cis, x)[None]
    axis = max(range(x.ndim - 1), key=x.size)
    for part in chunks(x.shape[axis], x.numel() // x.shape[axis]):
        index = (*[slice(None)] * axis, part)
        out[index] = rotated(x[index], freqs_cis[index] if freqs_cis.shape[axis] > 1 else freqs_cis, *options)


def _check_operand(
    op: str, names: Sequence[str], x: Tensor, freqs_cis: Tensor, scale: Tensor | None, rot_dim: int, cut: bool
) -> None:
    name, scale_name = names
    shape, freqs_shape = x.shape, freqs_cis.shape
    if not shape:
        refuse(op, name, "of shape ()", "at least 1-dimensional")
    channels = shape[-1]
    if scale is not None:
        checks.tensor(op, scale_name, scale, FLOATS, shape=(channels,), device=x.device)
        if len(shape) != 4:
            refuse(op, name, f"of shape {tuple(shape)}", "4-dimensional")
    if (
        type(rot_dim) is bool
        or not isinstance(rot_dim, (int, torch.SymInt))
        or rot_dim % 2
        or not 0 <= rot_dim <= channels
    ):
        refuse(op, "rot_dim", repr(rot_dim), f"an even integer from 0 to {channels}")
    if not rot_dim and channels % 2:
        refuse(op, name, f"of shape {tuple(shape)}", "of even size along its last axis")
    last = ((rot_dim or channels) // 2, 2, 2)
    fits = len(freqs_shape) <= len(shape) + 2 and freqs_shape[-3:] == last
    for axis in range(-4, -len(freqs_shape) - 1, -1) if fits else ():
        have, need = freqs_shape[axis], shape[axis + 2]
        longer = cut and axis == -4 and len(freqs_shape) == 6 and len(shape) == 4 and have > need != 1
        fits = fits and (have == need or have == 1 or longer)
    if not fits:
        allowed = (
            f"of shape (..., {last[0]}, 2, 2), where ... broadcasts to {tuple(shape[:-1])}, as in {name}"
        )
        refuse(op, "freqs_cis", f"of shape {tuple(freqs_shape)}", allowed)


def _check(
    op: str,
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    epsilon: float,
    rot_dim: int,
    split_half: bool,
) -> None:
    """Errors use the argument names of the entry point `op`."""
    single = op.endswith(("1", "1_"))
    q_name, k_name = ("x", "") if single else ("xq", "xk") if op.startswith("apply") else ("q", "k")
    scale_name = "scale" if single else "q_scale"
    checks.tensor(op, q_name, q, FLOATS)
    device = q.device
    checks.tensor(op, "freqs_cis", freqs_cis, FLOATS, device=device)
    checks.finite(op, "epsilon", epsilon, at_least=0)
    _check_operand(op, (q_name, scale_name), q, freqs_cis, q_scale, rot_dim, not split_half)
    if k is not None or not (single or op == "rope_"):
        checks.tensor(op, k_name, k, FLOATS, device=device)
        assert k is not None
        _check_operand(op, (k_name, "k_scale"), k, freqs_cis, k_scale, rot_dim, not split_half)
    if op.endswith("_"):
        read = {"freqs_cis": freqs_cis, scale_name: q_scale, "k_scale": k_scale}
        for name, tensor in {q_name: q, k_name: k, **read}.items():
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(f"{op}: {name} requires grad; it must not, as this op works in place")
        check_writable(op, q_name, q, **read, **{k_name: k})
        if k is not None:
            check_writable(op, k_name, k, **read)


def _check_one(op: str, x: Tensor, freqs_cis: Tensor, scale: Tensor | None, *options: Any) -> None:
    _check(op, x, None, freqs_cis, scale, None, *options)


def _like(x: Tensor) -> Tensor:
    """Dense, with the axes in x's order if that leaves each row contiguous."""
    strides = x.stride()
    keep = strides[-1] == 1 and all(stride > 1 for stride in strides[:-1])
    return torch.empty_like(x, memory_format=torch.preserve_format if keep else torch.contiguous_format)


def _reference(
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
    for out, x, scale in zip(outputs or (q, k), (q, k), (q_scale, k_scale), strict=True):
        if out is not None and x is not None:
            _fill(out, x, freqs_cis, scale, epsilon, split_half)


def _reference_one(
    out: Tensor,
    x: Tensor,
    freqs_cis: Tensor,
    scale: Tensor | None,
    epsilon: float,
    _rot_dim: int,
    split_half: bool,
) -> None:
    _fill(out, x, freqs_cis, scale, epsilon, split_half)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, channels, rot_dim, split_half, tolerance in [
        (torch.bfloat16, 128, 96, True, 2e-3),
        (torch.float16, 64, 0, False, 3e-4),
        (torch.float32, 32, 0, True, 1e-6),
        (torch.bfloat16, 10, 0, False, 2e-3),
    ]:
        q, k = (draws.normal(generator, 1, 5, heads, channels).to(dtype) for heads in (3, 2))
        freqs_cis = draws.normal(generator, 1, 5, 1, (rot_dim or channels) // 2, 2, 2)
        scales = draws.normal(generator, 2, channels).to(dtype)
        args = (q, k, freqs_cis, scales[0].clone(), scales[1].clone(), 1e-6, rot_dim, split_half)
        yield Sample(f"{dtype}, {channels} channels", args, tolerance)


def _samples_of_one(generator: torch.Generator) -> Iterator[Sample]:
    for label, (q, _, freqs_cis, scale, _, *options), tolerance in _samples(generator):
        yield Sample(label, (q, freqs_cis, scale, *options), tolerance)


_OPTIONS = "float epsilon, int rot_dim, bool split_half"
_PAIR = f"Tensor freqs_cis, Tensor? q_scale, Tensor? k_scale, {_OPTIONS}"

ROPE = Op(
    f"rope(Tensor q, Tensor k, {_PAIR}) -> (Tensor, Tensor)",
    "kitchen-attn",
    _check,
    lambda q, k, *_: (_like(q), _like(k)),
    _reference,
    _samples,
)
ROPE1 = Op(
    f"rope1(Tensor x, Tensor freqs_cis, Tensor? scale, {_OPTIONS}) -> Tensor",
    "kitchen-attn",
    _check_one,
    lambda x, *_: _like(x),
    _reference_one,
    _samples_of_one,
)
ROPE_IN_PLACE = Op(
    f"rope_(Tensor(a!) q, Tensor(b!)? k, {_PAIR}) -> ()",
    "kitchen-attn",
    _check,
    lambda *_: None,
    _reference,
    _samples,
)


def _fitted_operands(name: str, x: Any, freqs_cis: Any, scale: Any) -> tuple[Tensor, Tensor | None]:
    freqs_cis = forms.within_rank(freqs_cis, getattr(x, "ndim", 0) + 2)
    return freqs_cis, forms.norm_weight(scale, x) if name.startswith("rms") else None


def _pair(
    name: str,
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    epsilon: float = 0.0,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    freqs_cis, q_scale = _fitted_operands(name, q, freqs_cis, q_scale)
    k_scale = q_scale if k_scale is None else k_scale
    args = (q, k, freqs_cis, q_scale, k_scale, epsilon, rot_dim, "split_half" in name)
    _check(name, *args)
    if not name.endswith("_"):
        return ROPE.prechecked(*args)
    ROPE_IN_PLACE.prechecked(*args)
    return q, k


def _one(
    name: str, x: Tensor, freqs_cis: Tensor, scale: Tensor | None = None, epsilon: float = 0.0
) -> Tensor:
    freqs_cis, scale = _fitted_operands(name, x, freqs_cis, scale)
    options = (epsilon, 0, "split_half" in name)
    _check(name, x, None, freqs_cis, scale, None, *options)
    if not name.endswith("_"):
        return ROPE1.prechecked(x, freqs_cis, scale, *options)
    ROPE_IN_PLACE.prechecked(x, None, freqs_cis, scale, None, *options)
    return x


def rope_pair(name: str, *args: Any) -> tuple[Tensor, Tensor]:
    """The public function `name`, of two tensors. The name gives the pairing, and whether it is in place."""
    return _pair(name, *checks.plain(args)) if name.endswith("_") else replayed(_pair, name, *args)


def rope_one(name: str, *args: Any) -> Tensor:
    """The same for one tensor."""
    return _one(name, *checks.plain(args)) if name.endswith("_") else replayed(_one, name, *args)
