"""Finds the GPU runtime that torch has loaded. Kitchen never loads a second copy."""

import ctypes
import os
import sys
from pathlib import Path

import torch


def loaded_runtime(backend: str) -> str:
    """A name that reaches torch's runtime. Raises OSError with the reason if there is none."""
    if backend == "cuda":
        return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    if sys.platform == "win32":
        return f"amdhip64_{str(torch.version.hip).partition('.')[0]}.dll"
    # A symbol looked up through one of torch's libraries comes from the runtime that it is linked to,
    # whatever that file is called and whichever other copies the process holds.
    library = str(Path(torch.__file__).parent / "lib" / "libc10_hip.so")
    ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    return library
