"""Loose forms of an argument that comfy-kitchen's PyTorch path takes, each brought to the op's own form.

What does not have such a form is returned as it came, for the op's check to refuse.
"""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS

# What `functional.rms_norm` takes None for. Its arithmetic is in fp32 too.
_RMS_EPS = torch.finfo(torch.float32).eps
_WIDE = (torch.float64, torch.int32, torch.int64)


def number(value: Any) -> Any:
    """Python's number for NumPy's, or for a tensor of one element. Reading that waits for its GPU."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else checks.plain(value)


def numbers(values: Any) -> Any:
    """Python's numbers for a tensor, an array or a list of them."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return [number(value) for value in values] if isinstance(values, (tuple, list)) else values


def rms_eps(eps: Any) -> Any:
    """`nn.RMSNorm` has None by default."""
    return _RMS_EPS if eps is None else number(eps)


def norm_weight(weight: Any, x: Any) -> Any:
    """A norm without an affine weight has None."""
    return x.new_ones(x.shape[-1:]) if weight is None and isinstance(x, Tensor) else weight


def as_float(operand: Any) -> Any:
    """fp32 for float64 or integers: all arithmetic is in fp32."""
    return operand.float() if isinstance(operand, Tensor) and operand.dtype in _WIDE else operand


def within_rank(operand: Any, rank: int) -> Any:
    """Without the leading axes of size 1 that take it past `rank`."""
    while isinstance(operand, Tensor) and operand.ndim > rank and operand.shape[0] == 1:
        operand = operand[0]
    return operand


def no_autocast(device: torch.device) -> torch.autocast:
    """For an op's own steps in PyTorch. torch refuses to name the meta device."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def autocast(*operands: Any) -> tuple[Any, ...]:
    """Cast as `torch.autocast` casts the operands of a linear or a convolution."""
    kind = operands[0].device.type if isinstance(operands[0], Tensor) else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x for x in operands)
