"""Which of PyTorch's attentions a baseline ran. On a Radeon the default is often the slow, unfused one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from kitchen_core._base import torch_private


class AttentionWatch(TorchFunctionMode):
    backend: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch_private.native_attention:
            chosen = SDPBackend(torch_private.attention_backend(*args, **kwargs or {}))
            self.backend = chosen.name.lower().removesuffix("_attention")
        return func(*args, **kwargs or {})


def about_attention(backend: str) -> str:
    if backend == "math" and torch.version.hip:
        return "PyTorch's unfused attention; TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 may give its fused one"
    return f"PyTorch's {backend} attention"
