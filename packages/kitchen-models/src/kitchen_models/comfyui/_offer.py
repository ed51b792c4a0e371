"""Whether Kitchen's kernels take a call. What they do not take goes back to comfy-kitchen."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import Device, platform, public_functions, recording, signature, why_no_kernel

_REMEMBERED_CALLS = 4096

# By the call's signature: the reason to decline it, if there is one.
_verdicts: dict[Hashable, str | None] = {}


def missing_kernel(function: str, gpu: Device) -> str | None:
    """Why a public function has no kernel on `gpu`, whatever its arguments."""
    op = public_functions[function].op
    return why_no_kernel(op, gpu) if op else f"{function} launches nothing"


def devices_with_kernel(function: str) -> tuple[torch.device, ...]:
    machine = platform.current
    return tuple(machine.torch_device(g) for g in machine.devices() if not missing_kernel(function, g))


def declines(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The reason why kernels would not do all of this call. A dry run finds it, once for each signature."""
    key = signature(function, (args, *kwargs.items()))
    if key is None:
        return "its arguments are not all plain tensors on a GPU, without gradients, or plain values"
    if key not in _verdicts:
        if len(_verdicts) >= _REMEMBERED_CALLS:
            _verdicts.clear()
        _verdicts[key] = _dry_run(function, args, kwargs)
    return _verdicts[key]


def _dry_run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    try:
        with recording(dry=True) as calls:
            function(*args, **kwargs)
    # A TypeError is a keyword that another release of comfy-kitchen has added.
    except (ck.ArgumentError, ck.BackendError, TypeError) as error:
        return str(error)
    slow = [call.choice.reason for call in calls if call.choice.kernel is None]
    slow += [
        "the tuning table has comfy-kitchen faster"
        for call in calls
        if call.choice.tuned and call.choice.tuned.loses_to("peer")
    ]
    return slow[0] if slow else None if calls else "it has no kernel"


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
