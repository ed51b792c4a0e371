"""Everything Kitchen asks of the machine: its GPUs, their streams and their runtime.

This is the one seam for the RDNA simulator, which installs a subclass that claims CPU tensors.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from kitchen_core._base.torch_private import quick_allocator, raw_stream
from kitchen_core._machine.runtime import loaded_runtime


@dataclass(frozen=True, eq=False)
class Device:
    """One GPU. Compared by identity: what is cached for a device lasts as long as its platform."""

    backend: str  # "hip" or "cuda"
    index: int
    name: str
    target: str  # "gfx1201", "sm_90"
    multiprocessors: int  # WGPs on RDNA, SMs on NVIDIA
    memory_bytes: int
    wave_size: int = 32


class Alone(NamedTuple):
    """How a new process comes to see one GPU and no other."""

    # It is pickled, and called there.
    make: "Callable[[], Platform]"
    variables: dict[str, str]


class Platform:
    """The GPUs that torch sees."""

    def __init__(self) -> None:
        self._described: dict[int, Device] = {}

    def devices(self) -> list[Device]:
        # Asked anew each time: an early "none" must not outlive a driver that was slow to start.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [self._device(index) for index in range(count)]

    def device_of(self, tensor: torch.Tensor) -> Device | None:
        """The GPU that holds `tensor`, or None on a device that can have no kernels."""
        return self._device(tensor.get_device()) if tensor.is_cuda else None

    def device_at(self, place: torch.device) -> Device | None:
        """`device_of` a tensor that would be made there."""
        known = self._described.get(place.index) if place.type == "cuda" else None
        return known or self.device_of(torch.empty(0, device=place))

    # Tells apart tensors that differ in `device_of`, at less cost.
    place_of: Callable[[torch.Tensor], Any] = attrgetter("device")

    def allocator(self, device: Device) -> Callable[..., torch.Tensor]:
        """Makes an empty tensor there from its shape, strides and dtype. For use at once."""
        return quick_allocator(device.index)

    def torch_device(self, device: Device) -> torch.device:
        return torch.device("cuda", device.index)

    def runtime_library(self, device: Device) -> str:
        """The name under which the launchers find the runtime. It is loaded already."""
        return loaded_runtime(device.backend)

    def driver(self, device: Device) -> str:
        """The versions of the driver and of torch, on which the quickest way to run a call depends."""
        version = ctypes.c_int()
        query = "hipDriverGetVersion" if device.backend == "hip" else "cuDriverGetVersion"
        ctypes.CDLL(self.runtime_library(device))[query](ctypes.byref(version))
        return f"{device.backend} driver {version.value}, torch {torch.__version__}"

    def capturing(self, device: Device) -> bool:
        with torch.cuda.device(device.index):
            return torch.cuda.is_current_stream_capturing()

    def launch(self, launcher: Callable[..., Any], device: Device, args: Sequence[Any]) -> Any:
        """Call `launcher(stream, *args)`. It takes the address of each tensor in `args` itself."""
        return launcher(raw_stream(device.index), *args)

    def alone(self, device: Device) -> Alone | None:
        """None on a machine that no other process can have."""
        return Alone(Platform, dict([hiding_all_but(device)]))

    def _device(self, index: int) -> Device:
        return self._described.get(index) or self._described.setdefault(index, _describe(index))


def hiding_all_but(device: Device) -> tuple[str, str]:
    """The environment variable that leaves a new process this GPU alone, and its value."""
    name = f"{device.backend.upper()}_VISIBLE_DEVICES"
    # HIP reads CUDA's variable where its own is empty. A list that is in force numbers the GPUs anew.
    listed = os.environ.get(name) or os.environ.get("CUDA_VISIBLE_DEVICES")
    return name, listed.split(",")[device.index].strip() if listed else str(device.index)


def _describe(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        backend, target = "hip", card.gcnArchName.partition(":")[0]
    else:
        backend, target = "cuda", f"sm_{card.major}{card.minor}"
    return Device(
        backend, index, card.name, target, card.multi_processor_count, card.total_memory, card.warp_size
    )


current = Platform()


@contextmanager
def installed(platform: Platform) -> Iterator[None]:
    """Make `platform` the machine, for the whole process, while the context lasts."""
    global current
    previous, current = current, platform
    try:
        yield
    finally:
        current = previous
