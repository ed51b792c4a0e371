"""A machine with simulated RDNA devices, on which CPU tensors count as GPU tensors."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from families import GENERIC
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import UnavailableError
from simulator import native
from simulator.launches import Launch

# WGPs of the RX 6800 XT, RX 7900 XTX, Radeon 8060S, RX 9060 XT and RX 9070 XT.
_MULTIPROCESSORS = {"gfx1030": 36, "gfx1100": 48, "gfx1151": 20, "gfx1200": 16, "gfx1201": 32}


def _card_for(target: str) -> str:
    """A generic target is played by a card that no wheel has exact code for, or else by its own name."""
    if target not in GENERIC:
        return target
    built: set[str] = set()
    for plugin in discovery.plugins.values():
        try:
            built.update(plugin.index["built"])
        except UnavailableError:
            continue
    return next((card for card in GENERIC[target] if card not in built), target)


class Machine(platform.Platform):
    """Made by `simulate`."""

    def __init__(self, targets: Sequence[str], multiprocessors: int | None, **settings: Any) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        # The handle that launches are given, as torch's current stream would be.
        self.stream = 0
        # What the platform answers when asked whether a graph is being captured.
        self.is_capturing = False
        self._devices = [
            Device(
                "hip",
                index,
                f"simulated {card}",
                card,
                multiprocessors or _MULTIPROCESSORS.get(card, 16),
                16 << 30,
            )
            for index, card in enumerate(map(_card_for, targets))
        ]
        self._settings = settings
        self._lock = threading.RLock()

    def place(self, tensor: torch.Tensor, device: int) -> torch.Tensor:
        """Put `tensor`, and all that shares its storage, on a device. Other tensors are on the first."""
        tensor.untyped_storage().simulated_device = self._devices[device]
        return tensor

    @property
    def current_device(self) -> int:
        """The runtime's current device, in this thread."""
        index = ctypes.c_int()
        native.check(native.library().hipGetDevice(ctypes.byref(index)))
        return index.value

    @current_device.setter
    def current_device(self, index: int) -> None:
        native.check(native.library().hipSetDevice(index))

    @property
    def pending_error(self) -> int:
        """Takes the status that a failed call has left behind, or 0."""
        return native.library().hipGetLastError()

    def fail_next_launch(self, message: str = "unspecified launch failure") -> None:
        native.library().simFailNextLaunch(message.encode())

    def devices(self) -> list[Device]:
        return list(self._devices)

    def device_of(self, tensor: torch.Tensor) -> Device | None:
        if not tensor.is_cpu or not self._devices:
            return None
        return (len(self._devices) > 1 and self._placement(tensor)) or self._devices[0]

    def place_of(self, tensor: torch.Tensor) -> Any:
        return self.device_of(tensor) or tensor.device

    def allocator(self, device: Device) -> Callable[..., torch.Tensor]:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    def torch_device(self, device: Device) -> torch.device:
        return torch.device("cpu")

    def alone(self, device: Device) -> platform.Alone:
        return platform.Alone(partial(self._start, device.target, device.multiprocessors, self._settings), {})

    @classmethod
    def _start(cls, target: str, multiprocessors: int, settings: dict[str, Any]) -> "Machine":
        machine = cls([target], multiprocessors, **settings)
        machine._switch_on()
        return machine

    def runtime_library(self, device: Device) -> str:
        if sys.platform == "win32":  # The bridge stands where AMD's torch has its runtime.
            return super().runtime_library(device)
        return native.library()._name

    def driver(self, device: Device) -> str:
        return "no driver"

    def capturing(self, device: Device) -> bool:
        return self.is_capturing

    def launch(self, launcher: Callable[..., Any], device: Device, args: Sequence[Any]) -> Any:
        """Its kernels may touch the tensors in `args`, and nothing else."""
        with self._lock:
            try:
                for position, argument in enumerate(args):
                    for tensor in tree_leaves(argument) if isinstance(argument, list | tuple) else [argument]:
                        if isinstance(tensor, torch.Tensor):
                            self._declare(position, tensor, device)
                return launcher(self.stream, *args)
            finally:
                native.library().simForgetTensors()
                self.launches += map(Launch.parse, native.library().simTakeLaunches().splitlines())

    def _declare(self, position: int, tensor: torch.Tensor, device: Device) -> None:
        name = f"argument {position} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)})"
        if len(self._devices) > 1:
            # Outputs and workspaces are allocated as plain CPU tensors, and settle where they are first used.
            placed = self._placement(tensor)
            if placed not in (None, device):
                raise native.SimulatorError(f"{name} is on device {placed.index}, not on {device.index}")
            self.place(tensor, device.index)
        native.declare(name, tensor)

    def _placement(self, tensor: torch.Tensor) -> Device | None:
        device = getattr(tensor.untyped_storage(), "simulated_device", None)
        return device if device in self._devices else None

    def _switch_on(self) -> None:
        native.configure([device.target for device in self._devices], **self._settings)


@contextmanager
def simulate(
    *targets: str,
    multiprocessors: int | None = None,
    profile: bool = False,
    instruction_limit: int = 200_000_000,
) -> Iterator[Machine]:
    """Be a machine with one device for each target, while the context lasts.

    `profile` keeps the counts of each instruction. A workgroup that runs more than `instruction_limit`
    instructions is taken to be in an endless loop.
    """
    machine = Machine(targets, multiprocessors, profile=profile, instruction_limit=instruction_limit)
    outer = platform.current
    machine._switch_on()
    try:
        with platform.installed(machine):
            yield machine
    finally:
        if isinstance(outer, Machine):
            outer._switch_on()
