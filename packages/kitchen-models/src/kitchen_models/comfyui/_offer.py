"""Whether Kitchen's kernels take a call. What they do not take goes back to comfy-kitchen."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core import _dispatch, _functions, _op, _platform, _selection
from kitchen_core._dispatch import Choice
from kitchen_core._platform import Device
from kitchen_core._plugin import UnavailableError

_PLAIN = (Tensor, torch.nn.Parameter)
_REMEMBERED_CALLS = 4096

# By the call's signature: the reason to decline it, or the kernels that run it.
_verdicts: dict[Hashable, str | list[Choice]] = {}


class _DeclinedError(Exception):
    pass


def missing_kernel(function: str, gpu: Device) -> str | None:
    """Why a public function has no kernel on `gpu`, whatever its arguments."""
    try:
        _dispatch.kernel_choice(_op.ops[_functions.main_op(function)], gpu)
    except UnavailableError as error:
        return str(error)
    return None


def devices_with_kernel(function: str) -> tuple[torch.device, ...]:
    platform = _platform.current
    return tuple(platform.torch_device(g) for g in platform.devices() if not missing_kernel(function, g))


def declines(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The reason why kernels would not do all of this call. A dry run finds it, once for each signature."""
    try:
        signature = (
            function,
            _platform.current,
            _selection.priority,
            _selection.disabled,
            _selection.override.backend,
            *kwargs,
            *map(_describe, args),
            *map(_describe, kwargs.values()),
        )
    except _DeclinedError as reason:
        return str(reason)
    verdict = _verdicts.get(signature)
    if verdict is None:
        if len(_verdicts) >= _REMEMBERED_CALLS:
            _verdicts.clear()
        verdict = _verdicts[signature] = _dry_run(function, args, kwargs)
    if isinstance(verdict, str):
        return verdict
    # The first-use check may have failed since.
    for choice in verdict:
        if choice.gpu and choice.kernel and choice.kernel.family in choice.gpu.disabled:
            return choice.gpu.disabled[choice.kernel.family]
    return None


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if type(value) not in _PLAIN:
            raise _DeclinedError(f"an argument is a {type(value).__name__}")
        if value.requires_grad and torch.is_grad_enabled():
            raise _DeclinedError("an argument needs a gradient")
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    if value is None or isinstance(value, (int, float, str, torch.dtype)):
        # 1, 1.0 and True are equal, and an op may refuse only one of them.
        return type(value).__name__, value
    raise _DeclinedError(f"an argument is a {type(value).__name__}")


def _dry_run(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | list[Choice]:
    try:
        with _op.recording(dry=True) as calls:
            function(*args, **kwargs)
    # A TypeError is a keyword that another release of comfy-kitchen has added.
    except (ck.ArgumentError, ck.BackendError, TypeError) as error:
        return str(error)
    choices = [call.choice for call in calls]
    slow = [choice.reason for choice in choices if choice.kernel is None]
    return slow[0] if slow else choices or "it has no kernel"


def offer(name: str) -> Callable[..., bool]:
    """A test of whether the public function `name` takes these arguments, which torch.compile can trace."""
    function, devices = getattr(ck, name), devices_with_kernel(name)

    def takes(*args: Any, **kwargs: Any) -> bool:
        if not torch.compiler.is_compiling():
            return declines(function, args, kwargs) is None
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return tensors[0].device in devices and not trains

    return takes
