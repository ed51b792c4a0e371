"""What `kitchen doctor` finds out, as plain data."""

import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from platform import platform as system_name
from platform import python_version
from typing import Any

import torch

from kitchen_core._base import variables
from kitchen_core._engine import dispatch
from kitchen_core._engine.declaration import Declaration, declared
from kitchen_core._machine import discovery, platform, shell
from kitchen_core._machine.device_option import largest_first
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import UnavailableError

_VARIABLES = (
    variables.STRICT,
    variables.FIRST_USE_CHECK,
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
)
_GET_TORCH = "install torch's build for your GPU, with the command at https://pytorch.org/get-started/locally"
_KFD = Path("/dev/kfd")


def system() -> dict[str, Any]:
    return {
        "kitchen": discovery.VERSION,
        "python": python_version(),
        "system": system_name(),
        "torch": {"version": str(torch.__version__), "hip": torch.version.hip, "cuda": torch.version.cuda},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def diagnose() -> dict[str, Any]:
    notes = []
    try:
        devices = platform.current.devices()
    except Exception as error:  # A broken driver is just what this is run for.
        devices = []
        notes.append(_problem(f"torch cannot list the GPUs: {error}", "reinstall the GPU's driver"))
    else:
        if not devices:
            notes.append(_why_no_gpu())
        notes += _smaller_gpu_first(devices)
    if "HSA_OVERRIDE_GFX_VERSION" in os.environ:
        reason = (
            "HSA_OVERRIDE_GFX_VERSION makes every AMD GPU pose as another target. Kitchen has native code "
            "for all of RDNA2 to RDNA4 and does not need it, though torch itself may"
        )
        notes.append(_problem(reason, shell.unset_variable("HSA_OVERRIDE_GFX_VERSION")))
    wheels = sorted({op.wheel for op in declared.values()} | {*discovery.plugins, *discovery.skipped})
    return system() | {
        "wheels": {wheel: _wheel(wheel) for wheel in wheels},
        "devices": [_device(device) for device in devices],
        "notes": notes,
    }


def _problem(reason: str | None = None, fix: str | None = None) -> dict[str, str | None]:
    return {"reason": reason, "fix": fix}


def _smaller_gpu_first(devices: Sequence[Device]) -> Iterator[dict[str, str | None]]:
    largest = next(iter(largest_first(devices)), None)
    if largest and largest.index and largest.backend == "hip":
        first = devices[0]
        reason = (
            f"programs use GPU 0 by default, and {first.name} ({first.target}) is smaller than GPU "
            f"{largest.index}, {largest.name}. If it is an integrated GPU, torch itself may crash on it: "
            "hide it, in the terminal that starts your program"
        )
        yield _problem(reason, shell.set_variable(*platform.hiding_all_but(largest)))


def _why_no_gpu() -> dict[str, str | None]:
    ending = ", so every op runs on its reference"
    if not (torch.version.hip or torch.version.cuda):
        return _problem(f"this is a CPU build of torch{ending}", _GET_TORCH)
    if not torch.version.hip and _KFD.exists():
        return _problem(f"this is a CUDA build of torch, which cannot use an AMD GPU{ending}", _GET_TORCH)
    for name in _VARIABLES:
        if name.endswith("_VISIBLE_DEVICES") and name in os.environ:
            reason = f"torch sees no GPU with {name}={os.environ[name]!r}{ending}"
            return _problem(reason, shell.unset_variable(name))
    if torch.version.hip and _KFD.exists() and not os.access(_KFD, os.R_OK | os.W_OK):
        fix = 'sudo usermod -aG render,video "$USER"  # then log in again'
        return _problem(f"this user may not open {_KFD}{ending}", fix)
    if torch.version.hip:
        return _problem(f"torch's ROCm build sees no GPU{ending}", "install AMD's driver for the card")
    fix = f"install NVIDIA's driver or, for an AMD card, {_GET_TORCH}"
    return _problem(f"torch's CUDA build sees no GPU{ending}", fix)


def _wheel(wheel: str) -> dict[str, Any]:
    try:
        version = metadata.version(wheel)
    except metadata.PackageNotFoundError:
        version = None
    entry: dict[str, Any] = {"installed": version is not None, "version": version, "targets": []}
    try:
        return entry | {"targets": list(discovery.plugin_of(wheel).index["built"])} | _problem()
    except UnavailableError as error:
        return entry | _problem(error.reason, error.fix)


def _device(device: Device) -> dict[str, Any]:
    return {
        "index": device.index,
        "name": device.name,
        "backend": device.backend,
        "target": device.target,
        "multiprocessors": device.multiprocessors,
        "memory_bytes": device.memory_bytes,
        "runtime": _runtime(device),
        "ops": {name: _op(op, device) for name, op in sorted(declared.items())},
    }


def _runtime(device: Device) -> str:
    try:
        return platform.current.runtime_library(device)
    except OSError as error:
        return f"not found: {error}"


def _op(op: Declaration, device: Device) -> dict[str, str | None]:
    try:
        choice = dispatch.kernel_choice(op, device)
    except UnavailableError as error:
        return {"backend": "eager"} | _problem(error.reason, error.fix)
    assert choice.kernel
    proviso = ", except where PyTorch is faster" if choice.kernel.torch_is_faster else ""
    return {"backend": choice.backend} | _problem(choice.reason + proviso)
