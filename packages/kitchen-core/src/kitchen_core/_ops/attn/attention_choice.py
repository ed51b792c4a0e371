"""Whether INT8 attention is quicker than exact attention, on the GPU at hand."""

import math

import torch
from torch import Tensor

from kitchen_core._base.torch_private import assume_constant_result
from kitchen_core._engine import dispatch, tuning
from kitchen_core._machine import platform
from kitchen_core._ops.attn.exact import ATTENTION
from kitchen_core._ops.attn.int8_attention import INT8_ATTENTION

# For fp32, which has no exact kernel, and wherever there is no kernel to go by.
_USUAL_KEYS = 1024


@assume_constant_result
def _least_keys(place: torch.device, dtype: torch.dtype, head_dim: int) -> float:
    device = platform.current.device_at(place)
    if device is None or dtype == torch.float32 or dispatch.why_no_kernel(INT8_ATTENTION, device):
        return _USUAL_KEYS
    gpu = dispatch.kernel_choice(INT8_ATTENTION, device).gpu
    assert gpu
    by_width = gpu.plugin.index["families"][gpu.isa]["int8_attention_from"]
    return by_width["64" if head_dim <= 64 else "128"] or math.inf


def int8_attention_pays(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """By the tuning table where it has both, and else by the family's entry in targets.json."""
    device = None if torch.compiler.is_compiling() else platform.current.device_of(q)
    args = q, k, v, 1.0, None, False, False
    if device and (int8 := tuning.lookup(INT8_ATTENTION, device, args)):
        exact = tuning.lookup(ATTENTION, device, args)
        rivals = [*(exact.ms.values() if exact else ()), int8.ms.get("torch", math.inf)]
        if exact or int8.loses_to("torch"):
            return int8.ms["kitchen"] < min(rivals)
    return k.shape[2] >= _least_keys(q.device, q.dtype, q.shape[3])
