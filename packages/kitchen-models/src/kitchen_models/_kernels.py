"""Keeps a model on PyTorch's own 16-bit ops where a GPU lacks a kernel: they beat our fp32 references."""

import os

import torch

from kitchen_core import _dispatch, _platform
from kitchen_core._op import ops
from kitchen_core._plugin import UnavailableError


def worth_calling(op: str, place: torch.device) -> bool:
    """False, with one warning, on a GPU that has no kernel for the op. Under KITCHEN_STRICT the op raises."""
    device = _platform.current.device_of(torch.empty(0, device=place))
    try:
        if device:
            _dispatch.kernel_choice(ops[op], device)
    except UnavailableError as error:
        if os.environ.get("KITCHEN_STRICT", "0") not in ("", "0"):
            return True
        if (note := (op, f"in a model: {error}")) not in _dispatch._warned:
            _dispatch._warned.add(note)
            _dispatch._warn(f"the model uses PyTorch in place of {op}: {error}")
        return False
    return True


# All that torch.compiler.assume_constant_result does, apart from taking a second to import the compiler.
vars(worth_calling)["_dynamo_marked_constant"] = True
