"""Decides, call by call, between an op's kernel and its reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kitchen_core._base.errors import NoCapableBackendError
from kitchen_core._base.torch_private import assume_constant_result
from kitchen_core._base.variables import checks_first_use, is_strict
from kitchen_core._engine import selection, tuning
from kitchen_core._engine.declaration import Declaration, declared
from kitchen_core._engine.tuning_file import Tuned
from kitchen_core._engine.warning import warn_once
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import Gpu, Kernel, UnavailableError, describe_variant


class Choice(NamedTuple):
    backend: str
    reason: str
    # The reference stands in for a kernel that should have run: warn, or raise under KITCHEN_STRICT.
    fallback: bool = False
    kernel: Kernel | None = None
    gpu: Gpu | None = None
    # What the tuner's table has for this call. The kernel is run with its variant.
    tuned: Tuned | None = None


_NO_KERNELS_HERE = Choice("eager", "this kind of device has no kernels")
_CHOSEN = Choice("eager", "the backend selection puts it first")
_TORCH_IS_FASTER = Choice("eager", "PyTorch is faster than the kernel on this device")
_TUNED_TO_TORCH = Choice("eager", "the tuning table has PyTorch faster than the kernel")
_UNCHECKED = "its kernel cannot get its first-use check while a graph is captured: call it once beforehand"

_kernel_choices: dict[tuple[Declaration, Device], Choice] = {}
# Why each disabled family was disabled. What was decided before the last of them may be out of date.
failures: frozenset[str] = frozenset()


def kernel_choice(op: Declaration, device: Device) -> Choice:
    """The kernel of `op` on `device`, whatever the arguments. Raises UnavailableError if it has none."""
    choice = _kernel_choices.get((op, device))
    if choice is None:
        choice = _kernel_choices[op, device] = _find_kernel(op, device)
    return choice


def why_no_kernel(op: Declaration, device: Device) -> str | None:
    """None if `op` has a kernel on `device`."""
    try:
        kernel_choice(op, device)
    except UnavailableError as error:
        return str(error)
    return None


@assume_constant_result
def worth_calling(op: str, place: torch.device) -> bool:
    """For a model, whose own 16-bit ops beat our fp32 references.

    False, with one warning, on a GPU that has no kernel for the op. Under KITCHEN_STRICT the op raises.
    """
    device = platform.current.device_at(place)
    reason = device and why_no_kernel(declared[op], device)
    if not reason or is_strict():
        return True
    warn_once(f"the model uses PyTorch in place of {op}: {reason}")
    return False


def _find_kernel(op: Declaration, device: Device) -> Choice:
    if op.name not in discovery.kernels:
        raise UnavailableError(f"{discovery.plugin_of(op.wheel).wheel} has no {op.name} kernel")
    plugin, kernel = discovery.kernels[op.name]
    gpu = plugin.gpu(device)
    if lacking := sorted(set(kernel.needs) - gpu.elements):
        raise UnavailableError(
            f"{plugin.wheel} has no {op.name} kernel for {gpu.isa} ({device.target}), "
            f"which does not multiply {' or '.join(lacking)}"
        )
    if kernel.family in gpu.disabled:
        raise UnavailableError(gpu.disabled[kernel.family])
    return Choice(device.backend, f"{plugin.wheel}, built for {gpu.code_target}", False, kernel, gpu)


def disable(gpu: Gpu, family: str, failure: str) -> None:
    """Send a family's ops to their references on this device, with one warning for them all."""
    global failures
    reason = (
        f"the {family} kernels of {gpu.plugin.wheel} failed their check on {gpu.device.name} "
        f"({gpu.device.target}) and are disabled: {failure}"
    )
    gpu.disabled[family] = reason
    failures |= {reason}
    _kernel_choices.clear()
    warn_once(f"{reason}. The slower references run instead. Please report the output of `kitchen selftest`.")


def choose(op: Declaration, args: Sequence[Any]) -> Choice:
    """What runs this call. The first argument of every op is a tensor, and its device decides."""
    device = platform.current.device_of(args[0])
    forced, order = selection.override.backend, selection.order()
    eager = _CHOSEN if device else _NO_KERNELS_HERE
    reasons: dict[str, str] = {}
    for backend in order:
        if backend in selection.disabled:
            reasons[backend] = "it is disabled"
        elif backend == "eager":
            return eager
        elif device and backend == device.backend:
            choice = _offer_to_kernel(op, device, args)
            if choice.kernel is None:
                eager, reasons[backend] = choice, choice.reason
            elif backend != forced and _eager_is_better(choice, order, args):
                return _TUNED_TO_TORCH if choice.tuned else _TORCH_IS_FASTER
            else:
                return choice
    reasons.setdefault("eager", "it is not in the priority list")
    raise NoCapableBackendError(op.name, reasons)


def runs_on_kernel(op: str, *args: Any) -> bool:
    return choose(declared[op], args).kernel is not None


def _offer_to_kernel(op: Declaration, device: Device, args: Sequence[Any]) -> Choice:
    try:
        choice = kernel_choice(op, device)
    except UnavailableError as error:
        return Choice("eager", str(error), fallback=True)
    assert choice.kernel
    assert choice.gpu
    reason = choice.kernel.declines and choice.kernel.declines(choice.gpu, *args)
    if (
        choice.kernel.family in choice.gpu.untrusted
        and checks_first_use()
        and platform.current.capturing(device)
    ):
        reason = reason or _UNCHECKED
    if reason:
        return Choice("eager", reason, fallback=True)
    tuned = tuning.lookup(op, device, args)
    return _following(choice, tuned) if tuned else choice


def _following(choice: Choice, tuned: Tuned) -> Choice:
    assert choice.kernel
    variants = choice.kernel.variants(choice.gpu) if choice.kernel.variants and choice.gpu else ()
    if tuned.variant and tuned.variant not in variants:
        tuning.ignore("it names a variant that the kernel lacks")
        return choice
    chosen = describe_variant(tuned.variant) or "the default"
    return choice._replace(reason=f"{choice.reason}; the tuning table chose {chosen}", tuned=tuned)


def _eager_is_better(choice: Choice, order: Sequence[str], args: Sequence[Any]) -> bool:
    assert choice.kernel
    faster = choice.kernel.torch_is_faster
    if faster is None or "eager" not in order or "eager" in selection.disabled:
        return False
    return choice.tuned.loses_to("eager") if choice.tuned else faster(choice.gpu, *args)


def report_fallback(op: Declaration, args: Sequence[Any], reason: str) -> None:
    if is_strict():
        device = platform.current.device_of(args[0])
        assert device
        raise NoCapableBackendError(op.name, {device.backend: reason, "eager": "KITCHEN_STRICT is set"})
    if reason not in failures:
        warn_once(f"{op.name} runs on its slower reference: {reason}")
