"""Every use of torch's private names, so that a new release of torch has one file to break."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_functional_tensor: Callable[[Tensor], bool] = torch._is_functional_tensor
attention_backend: Callable[..., int] = torch._fused_sdp_choice
scaled_mm: Callable[..., Tensor] = torch._scaled_mm
# What a function mode is shown, even after a wrapper has taken its name in torch.nn.functional.
native_attention: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that takes over each op, and so may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def torch_is_watching() -> bool:
    """Whether a dispatch mode, a tracer or a function transform expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def under_function_mode() -> bool:
    """Whether any is active, apart from that of `torch.device`, which only fills in an argument."""
    depth = torch._C._len_torch_function_stack()
    return bool(depth) and not isinstance(torch._C._get_function_stack_at(depth - 1), DeviceContext)


def call_beneath_modes(mode: torch.overrides.TorchFunctionMode, call: Callable[[], Any]) -> Any:
    """Like `with mode: call()`, but the modes that are already active see each function first."""
    if not under_function_mode():
        with mode:
            return call()
    outer = torch._C._pop_torch_function_stack()

    def call_under_outer() -> Any:
        torch._C._push_on_torch_function_stack(outer)
        try:
            return call()
        finally:
            torch._C._pop_torch_function_stack()

    try:
        return call_beneath_modes(mode, call_under_outer)
    finally:
        torch._C._push_on_torch_function_stack(outer)


def without_autocast() -> AbstractContextManager[Any]:
    """On every kind of device at once."""
    return torch._C._DisableAutocast()


def raw_stream(device_index: int) -> int:
    """The current stream's handle, at a tenth of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def quick_allocator(device_index: int) -> Callable[..., Tensor]:
    """`empty_strided` on a GPU. The compiler's own takes a third of the time, but only the current device."""
    if torch._C._cuda_getDevice() == device_index:
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    place = torch.device("cuda", device_index)
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def schema_parameters(overload: Any) -> list[torch.Argument]:
    return overload._schema.arguments


# The public forms of these two take a second to import the compiler.


def assume_constant_result(function: _Function) -> _Function:
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: _Function) -> _Function:
    return _disable_dynamo(function)  # type: ignore[return-value]
