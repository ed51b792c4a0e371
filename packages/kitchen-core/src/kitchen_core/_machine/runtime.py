"""Finds the GPU runtime that torch has loaded. Kitchen never loads a second copy.

torch's ROCm builds get theirs in three ways: bundled in torch/lib under a name with no version, preloaded
from the rocm-sdk wheels, or from the system's ROCm. Its name need not follow ROCm's version either. So no
name is guessed: the runtime is the one to which the loader binds torch's own library c10_hip.
"""

import ctypes
import os
import re
import sys
from functools import cache
from pathlib import Path

import torch

_SYMBOL = "hipGetDevice"


def loaded_runtime(backend: str) -> str:
    """A name that reaches torch's runtime. Raises OSError with the reason if there is none."""
    if backend == "cuda":
        return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    libraries = Path(torch.__file__).parent / "lib"
    if sys.platform == "win32":
        return _imported_runtime(libraries / "c10_hip.dll")
    return _bound_runtime(libraries / "libc10_hip.so")


class _AddressInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _bound_runtime(library: Path) -> str:
    """Searches as the loader does: the global scope, where LD_PRELOAD wins, then the library's links."""
    process = ctypes.CDLL(None)
    function = getattr(process, _SYMBOL, None)
    if function is None:
        # The bare name serves a distribution that keeps torch's libraries elsewhere.
        name = str(library) if library.exists() else library.name
        function = getattr(ctypes.CDLL(name, mode=os.RTLD_NOLOAD), _SYMBOL, None)
    info = _AddressInfo()
    if function is None or not process.dladdr(function, ctypes.byref(info)):
        raise OSError(f"{library} is linked to no HIP runtime; Kitchen needs ROCm 6 or later")
    return os.fsdecode(info.file)


@cache
def _imported_runtime(library: Path) -> str:
    """The runtime in a DLL's import table. Windows binds an import to the loaded module of that name."""
    names = re.findall(rb"amdhip64(?:_\d+)?\.dll", library.read_bytes(), re.IGNORECASE)
    if not names:
        raise OSError(f"{library} imports no amdhip64 DLL; Kitchen needs ROCm 6 or later")
    return max(names, key=len).decode()
