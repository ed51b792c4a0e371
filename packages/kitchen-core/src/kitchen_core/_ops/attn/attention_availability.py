"""Whether a device has the attention kernels."""

import torch

from kitchen_core._engine import dispatch, selection
from kitchen_core._engine.calling import Op
from kitchen_core._engine.functions import public
from kitchen_core._machine import platform
from kitchen_core._ops.attn.attention_plan import MAX_HEAD_DIM
from kitchen_core._ops.attn.decode import DECODE_ATTENTION
from kitchen_core._ops.attn.int8_attention import INT8_ATTENTION
from kitchen_core._ops.attn.listed import LISTED_ATTENTION
from kitchen_core._ops.attn.sol_attn import SOL_ATTN

DeviceLike = torch.device | str | int | None


def _has_kernel(op: Op, wanted: DeviceLike) -> bool:
    machine = platform.current
    devices = machine.devices()
    place = torch.device("cuda", wanted) if isinstance(wanted, int) else wanted and torch.device(wanted)
    if place:
        devices = [device for device in devices if place.type in ("cuda", machine.torch_device(device).type)]
    if place and place.index is not None:
        index = place.index
    else:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return any(
        device.index == index and selection.prefers(device.backend) and not dispatch.why_no_kernel(op, device)
        for device in devices
    )


@public(None)
def int8_attention_is_available(device: DeviceLike = None) -> bool:
    """Whether `int8_attention` would run on a kernel on `device`, by default the current GPU."""
    return _has_kernel(INT8_ATTENTION, device)


@public(None)
def sol_attn_is_available(device: DeviceLike = None, head_dim: int = 128) -> bool:
    """Whether `sol_attn` would run on a kernel for `head_dim` on `device`, by default the current GPU."""
    return 1 <= head_dim <= MAX_HEAD_DIM and _has_kernel(SOL_ATTN, device)


@public(None)
def vsa2_attn_is_available(device: DeviceLike = None) -> bool:
    """Whether `vsa2_attn` would run on a kernel on `device`, by default the current GPU."""
    return _has_kernel(LISTED_ATTENTION, device)


@public(None)
def flash_attention_decode_is_available(device: DeviceLike = None) -> bool:
    """Whether `flash_attention_decode` would run on a kernel on `device`, by default the current GPU."""
    return _has_kernel(DECODE_ATTENTION, device)


@public(None)
def flash_attention_decode_gqa_is_available(
    device: DeviceLike = None, dtype: torch.dtype = torch.bfloat16
) -> bool:
    """The same for `flash_attention_decode_gqa` in that dtype."""
    return dtype in (torch.float16, torch.bfloat16) and _has_kernel(DECODE_ATTENTION, device)
