"""Decides, call by call, between an op's kernel and its reference."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kitchen_core import _discovery, _fixes, _platform, _selection
from kitchen_core._errors import FallbackWarning, NoCapableBackendError
from kitchen_core._platform import Device
from kitchen_core._plugin import Gpu, Kernel, Plugin, UnavailableError

if TYPE_CHECKING:
    from kitchen_core._op import Op
    from kitchen_core._replay import Script


class Choice(NamedTuple):
    backend: str
    reason: str
    # The reference stands in for a kernel that should have run: warn, or raise under KITCHEN_STRICT.
    fallback: bool = False
    kernel: Kernel | None = None
    gpu: Gpu | None = None


_NO_KERNELS_HERE = Choice("eager", "this kind of device has no kernels")
_CHOSEN = Choice("eager", "the backend selection puts it first")
_TORCH_IS_FASTER = Choice("eager", "PyTorch is faster than the kernel on this device")

_kernel_choices: dict[tuple["Op", Device], Choice] = {}
# Whole calls, by signature: see _replay. None marks one that cannot be replayed.
scripts: dict[tuple[Any, ...], "Script | None"] = {}
_warned: set[tuple[str, str]] = set()


def kernel_choice(op: "Op", device: Device) -> Choice:
    """The kernel of `op` on `device`, whatever the arguments. Raises UnavailableError if it has none."""
    choice = _kernel_choices.get((op, device))
    if choice is None:
        choice = _kernel_choices[op, device] = _find_kernel(op, device)
    return choice


def plugin_of(wheel: str) -> Plugin:
    if wheel in _discovery.skipped:
        fix = _fixes.install("kitchen-core", wheel, replace=True)
        raise UnavailableError(f"{wheel} was skipped: {_discovery.skipped[wheel]}", fix)
    if wheel not in _discovery.plugins:
        raise UnavailableError(f"{wheel} is not installed", _fixes.install(wheel))
    return _discovery.plugins[wheel]


def _find_kernel(op: "Op", device: Device) -> Choice:
    if op.name not in _discovery.kernels:
        raise UnavailableError(f"{plugin_of(op.wheel).wheel} has no {op.name} kernel")
    plugin, kernel = _discovery.kernels[op.name]
    gpu = plugin.gpu(device)
    if gpu.isa not in kernel.isas:
        raise UnavailableError(f"{plugin.wheel} has no {op.name} kernel for {gpu.isa} ({device.target})")
    if kernel.family in gpu.disabled:
        raise UnavailableError(gpu.disabled[kernel.family])
    return Choice(device.backend, f"{plugin.wheel}, built for {gpu.code_target}", False, kernel, gpu)


def disable(gpu: Gpu, family: str, failure: str) -> None:
    """Send a family's ops to their references on this device, with one warning for them all."""
    reason = (
        f"the {family} kernels of {gpu.plugin.wheel} failed their check on {gpu.device.name} "
        f"({gpu.device.target}) and are disabled: {failure}"
    )
    gpu.disabled[family] = reason
    _kernel_choices.clear()
    scripts.clear()
    _warned.update((kernel.op, reason) for kernel in gpu.kernels if kernel.family == family)
    _warn(f"{reason}. The slower references run instead. Please report the output of `kitchen selftest`.")


def choose(op: "Op", args: Sequence[Any]) -> Choice:
    """What runs this call. The first argument of every op is a tensor, and its device decides."""
    device = _platform.current.device_of(args[0])
    forced = _selection.override.backend
    order = (forced, *_selection.priority) if forced else _selection.priority
    eager = _CHOSEN if device else _NO_KERNELS_HERE
    failures: dict[str, str] = {}
    for backend in order:
        if backend in _selection.disabled:
            failures[backend] = "it is disabled"
        elif backend == "eager":
            return eager
        elif device and backend == device.backend:
            choice = _offer_to_kernel(op, device, args)
            if choice.kernel is None:
                eager, failures[backend] = choice, choice.reason
            elif backend != forced and _eager_is_better(choice, order, args):
                return _TORCH_IS_FASTER
            else:
                return choice
    failures.setdefault("eager", "it is not in the priority list")
    raise NoCapableBackendError(op.name, failures)


def _offer_to_kernel(op: "Op", device: Device, args: Sequence[Any]) -> Choice:
    try:
        choice = kernel_choice(op, device)
    except UnavailableError as error:
        return Choice("eager", str(error), fallback=True)
    assert choice.kernel
    reason = choice.kernel.declines and choice.kernel.declines(choice.gpu, *args)
    return Choice("eager", reason, fallback=True) if reason else choice


def _eager_is_better(choice: Choice, order: Sequence[str], args: Sequence[Any]) -> bool:
    assert choice.kernel
    faster = choice.kernel.torch_is_faster
    if faster is None or "eager" not in order or "eager" in _selection.disabled:
        return False
    return faster(choice.gpu, *args)


def report_fallback(op: "Op", args: Sequence[Any], reason: str) -> None:
    if os.environ.get("KITCHEN_STRICT", "0") not in ("", "0"):
        device = _platform.current.device_of(args[0])
        assert device
        raise NoCapableBackendError(op.name, {device.backend: reason, "eager": "KITCHEN_STRICT is set"})
    if (op.name, reason) not in _warned:
        _warned.add((op.name, reason))
        _warn(f"{op.name} runs on its slower reference: {reason}")


def _warn(message: str) -> None:
    """Warn at the user's own line, however many of Kitchen's and torch's frames lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("kitchen_", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
