"""The simulator's library, as ctypes sees it."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import torch


class SimulatorError(RuntimeError):
    """A call into the simulated runtime failed."""


def _llvm() -> Path:
    spec = importlib.util.find_spec("rocm") and importlib.util.find_spec("rocm.llvm")
    if not spec or not spec.origin:
        raise SimulatorError("the simulator decodes with LLVM: pip install rocm-llvm-python")
    return Path(spec.origin).with_name("librocmllvm.so")


def _files() -> tuple[Path, bytes]:
    """The simulator, and the LLVM that it loads. Under Wine, tools/wine.py has bridged the Linux build."""
    if sys.platform == "win32":
        if "KITCHEN_TEST_LLVM" not in os.environ:
            raise SimulatorError("the simulator needs Linux, or Wine by way of `python dev.py wine`")
        return Path(torch.__file__).parent / "lib/amdhip64_7.dll", os.environ["KITCHEN_TEST_LLVM"].encode()
    from simulator import build

    llvm = _llvm()
    return build.library(), bytes(llvm)


@cache
def library() -> ctypes.CDLL:
    simulator, llvm = _files()
    loaded = ctypes.CDLL(str(simulator))
    loaded.hipGetErrorString.restype = loaded.simTakeLaunches.restype = c_char_p
    loaded.hipModuleLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    loaded.simConfigure.argtypes = [c_int, c_void_p, c_uint64, c_int]
    loaded.simDeclareTensor.argtypes = [c_char_p, c_uint64, c_uint64, c_uint64, c_int, c_void_p]
    loaded.simTakeTrace.restype = c_uint64
    loaded.simReplay.restype = c_double
    if status := loaded.simLoadLlvm(llvm):
        raise SimulatorError(loaded.hipGetErrorString(status).decode())
    return loaded


def check(status: int) -> None:
    if status:
        library().hipGetLastError()
        raise SimulatorError(library().hipGetErrorString(status).decode())


def configure(targets: Sequence[str], instruction_limit: int, profile: bool) -> None:
    names = (c_char_p * len(targets))(*(target.encode() for target in targets))
    library().simConfigure(len(targets), names, instruction_limit, profile)


def declare(name: str, tensor: torch.Tensor) -> None:
    """Let launches touch the elements of `tensor`, and not the gaps between them."""
    if not tensor.numel():
        return
    run = span = item = tensor.element_size()
    axes: list[int] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        step = stride * item
        # An axis that closes up on the last, or interleaves with it, makes one run of everything so far.
        if step < span or (step == span and not axes):
            axes, run = [], span + (size - 1) * step
        else:
            axes = [size, step, *axes]
        span += (size - 1) * step
    library().simDeclareTensor(
        name.encode(), tensor.data_ptr(), span, run, len(axes) // 2, (c_uint64 * len(axes))(*axes)
    )


def unknown_instructions(code_object: bytes) -> list[str]:
    """Every instruction of a code object that the simulator could not execute, with the reason."""
    report = c_char_p()
    check(library().simUnknownInstructions(code_object, ctypes.byref(report)))
    return (report.value or b"").decode().splitlines()
