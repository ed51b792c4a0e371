"""Finds the GPU runtime that torch has loaded. Kitchen never loads a second copy.

torch's ROCm builds get theirs in three ways: bundled in torch/lib under a name with no version, preloaded
from the rocm-sdk wheels, or from the system's ROCm. Its name need not follow ROCm's version either. So no
name is guessed: torch's own library c10_hip is linked to the right one.
"""

import re
import sys
from functools import cache
from pathlib import Path

import torch


def loaded_runtime(backend: str) -> str:
    """A name that reaches torch's runtime. Raises OSError with the reason if there is none."""
    if backend == "cuda":
        return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    libraries = Path(torch.__file__).parent / "lib"
    if sys.platform == "win32":
        return _imported_runtime(libraries / "c10_hip.dll")
    # A symbol looked up through a library also comes from those that it is linked to. The loader knows a
    # loaded library by its soname too, which serves a distribution that keeps torch's libraries elsewhere.
    library = libraries / "libc10_hip.so"
    return str(library) if library.exists() else library.name


@cache
def _imported_runtime(library: Path) -> str:
    """The HIP runtime in a DLL's import table. Windows binds an import to the loaded module of that name."""
    names = re.findall(rb"amdhip64(?:_\d+)?\.dll", library.read_bytes(), re.IGNORECASE)
    if not names:
        raise OSError(
            f"{library} (HIP {torch.version.hip}) imports no amdhip64 DLL; Kitchen needs ROCm 6 or later"
        )
    return max(names, key=len).decode()
