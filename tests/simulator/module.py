"""Loads and launches a code object by hand, where there is no launcher to do it."""

import ctypes
import struct
from collections.abc import Sequence

import torch

from simulator import native
from simulator.launches import Launch
from simulator.machine import Machine


def _pack(parameter: object) -> bytes:
    """An integer or a tensor's address takes eight bytes. A tuple is a struct of such fields."""
    if isinstance(parameter, tuple):
        return b"".join(map(_pack, parameter))
    return struct.pack("<q", parameter.data_ptr() if isinstance(parameter, torch.Tensor) else parameter)


class Module:
    """A code object on the machine's current device."""

    def __init__(self, machine: Machine, code_object: bytes) -> None:
        self._machine = machine
        self._handle = ctypes.c_void_p()
        native.check(native.library().hipModuleLoadData(ctypes.byref(self._handle), code_object))

    def unload(self) -> None:
        native.check(native.library().hipModuleUnload(self._handle))

    def launch(
        self, kernel: str, grid: Sequence[int], threads: int, *parameters: object, lds_bytes: int = 0
    ) -> Launch:
        library = native.library()
        function = ctypes.c_void_p()
        native.check(library.hipModuleGetFunction(ctypes.byref(function), self._handle, kernel.encode()))
        packed = [_pack(parameter) for parameter in parameters]
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        shape = (*grid, 1, 1)[:3]

        def launcher(stream: int, *_: object) -> None:
            native.check(
                library.hipModuleLaunchKernel(
                    function, *shape, threads, 1, 1, lds_bytes, stream, pointers, None
                )
            )

        self._machine.launch(launcher, self._machine.devices()[self._machine.current_device], parameters)
        return self._machine.launches[-1]
