"""Whether a device has the attention kernels."""

import torch

from kitchen_core import _dispatch, _platform
from kitchen_core._op import Op
from kitchen_core._ops.attention_plan import MAX_HEAD_DIM
from kitchen_core._ops.int8_attention import INT8_ATTENTION
from kitchen_core._ops.sol_attn import SOL_ATTN
from kitchen_core._plugin import UnavailableError

DeviceLike = torch.device | str | int | None


def _has_kernel(op: Op, wanted: DeviceLike) -> bool:
    platform = _platform.current
    devices = platform.devices()
    place = torch.device("cuda", wanted) if isinstance(wanted, int) else wanted and torch.device(wanted)
    if place:
        devices = [device for device in devices if place.type in ("cuda", platform.torch_device(device).type)]
    if place and place.index is not None:
        index = place.index
    else:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        return any(device.index == index and _dispatch.kernel_choice(op, device).kernel for device in devices)
    except UnavailableError:
        return False


def int8_attention_is_available(device: DeviceLike = None) -> bool:
    """Whether `int8_attention` has a kernel on `device`, by default the current GPU."""
    return _has_kernel(INT8_ATTENTION, device)


def sol_attn_is_available(device: DeviceLike = None, head_dim: int = 128) -> bool:
    """Whether `sol_attn` has a kernel for `head_dim` on `device`, by default the current GPU."""
    return 1 <= head_dim <= MAX_HEAD_DIM and _has_kernel(SOL_ATTN, device)
