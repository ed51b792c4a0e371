"""PyTorch's fused attention for NVIDIA, which is faster there than our kernel, where it keeps our rules."""

import torch
from torch import Tensor
from torch.backends import cuda

from kitchen_core._base.torch_private import without_autocast


def torch_has_a_kernel(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool, return_lse: bool
) -> bool:
    """Whether `attend_fused` does the whole op, and never on PyTorch's unfused path.

    Its kernels give no log-sum-exp, and take a row's maximum before they scale it. They lose a row whose
    biases are all very low, and let a masked NaN through, which can be mended only for padding.
    """
    if not q.is_cuda or torch.version.hip or return_lse or scale <= 0:
        return False
    if q.dtype == torch.float32 or q.shape[3] > 256:
        return False
    if mask is not None and (is_causal or mask.dtype != torch.bool or mask.shape[1:] != (1, 1, k.shape[2])):
        return False
    for x in (q, k, v):
        strides = x.stride()
        if (strides[0] | strides[1] | strides[2]) % 8 or x.data_ptr() % 16:
            return False
    call = cuda.SDPAParams(q, k, v, mask, 0.0, is_causal, q.shape[1] != k.shape[1])
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def attend_fused(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool, _lse: bool
) -> Tensor:
    if mask is not None:
        k, v = k.where(mask.mT, 0), v.where(mask.mT, 0)
        # A batch item with no key attends to all of those zeros: PyTorch's result for it is not defined.
        mask = mask | ~mask.any(3, keepdim=True)
    with without_autocast():
        # Not through torch.nn.functional, whose calls may be routed to us or to INT8.
        return torch.ops.aten.scaled_dot_product_attention.default(
            q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
