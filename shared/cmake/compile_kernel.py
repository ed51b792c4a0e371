"""Compiles one .hip file for one target into a gzipped code object.

CMake runs it: compile_kernel.py TARGET SOURCE OUTPUT INCLUDE_DIR... The assembly and the list of headers
stay beside OUTPUT.
"""

import gzip
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from targets import GENERIC, ISA, WAVE_SIZE


def _run(*command: str | Path) -> None:
    status = subprocess.run(command).returncode
    if status:
        raise SystemExit(status)


def _clang_and_linker() -> tuple[list[str], list[str]]:
    named = os.environ.get("KITCHEN_HIP_COMPILER")
    if named:
        clang = shutil.which(named)
        if clang is None:
            raise SystemExit(f"KITCHEN_HIP_COMPILER is {named}, which is not a program")
        linker = shutil.which("ld.lld", path=Path(clang).resolve().parent) or shutil.which("ld.lld")
        if linker is None:
            raise SystemExit(f"KITCHEN_HIP_COMPILER is {named}, but there is no ld.lld beside it or on PATH")
        return [clang], [linker]
    spec = importlib.util.find_spec("ziglang")
    zig = spec and spec.origin and shutil.which("zig", path=Path(spec.origin).parent)
    if not zig:
        raise SystemExit("AMD targets need a compiler: pip install ziglang, or set KITCHEN_HIP_COMPILER")
    return [zig, "clang"], [zig, "ld.lld"]


def _compile_for_amd(target: str, source: Path, binary: Path, flags: list[str]) -> None:
    clang, linker = _clang_and_linker()
    assembly, unlinked = binary.with_suffix(".s"), binary.with_suffix(".o")
    version = f"-mcode-object-version={6 if target in GENERIC else 5}"
    # clang's driver drops -MF when it compiles for the device alone.
    for word in ("-dependency-file", binary.with_suffix(".d"), "-MT", binary.with_suffix(".gz")):
        flags += ["-Xclang", str(word)]
    # No contraction: only an explicit fma fuses, so that every family rounds alike.
    _run(
        *clang, "-x", "hip", "-nogpuinc", "-nogpulib", "-nostdinc", "--offload-device-only",
        f"--offload-arch={target}", version, "-mno-wavefrontsize64", "-ffp-contract=off", "-fuse-cuid=none",
        f"-DKITCHEN_{ISA[target].upper().replace('.', '_')}", "-Wall", *flags, "-S", source, "-o", assembly,
    )  # fmt: skip
    widths = set(re.findall(r"\.wavefront_size:\s*(\d+)", assembly.read_text(encoding="utf-8")))
    if widths - {str(WAVE_SIZE)}:
        raise SystemExit(f"{source} compiled for waves of {', '.join(widths)} lanes, not {WAVE_SIZE}")
    _run(*clang, "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", version, "-c", assembly, "-o", unlinked)
    _run(*linker, "-shared", "--no-undefined", unlinked, "-o", binary)


def _compile_for_nvidia(target: str, source: Path, binary: Path, flags: list[str]) -> None:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise SystemExit(f"{target} needs nvcc on PATH")
    code = f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}"
    flags += ["-MD", "-MF", str(binary.with_suffix(".d")), "-MT", str(binary.with_suffix(".gz"))]
    _run(
        nvcc, "-x", "cu", "-cubin", code, "-fmad=false", "--expt-relaxed-constexpr", "-DKITCHEN_NVIDIA",
        "-Xptxas=-warn-spills,-warn-lmem-usage", *flags, source, "-o", binary,
    )  # fmt: skip


def main(target: str, source: str, output: str, *includes: str) -> None:
    packed = Path(output)
    packed.parent.mkdir(parents=True, exist_ok=True)
    binary = packed.with_suffix(".co")
    flags = ["-std=c++20", "-O3", *(f"-I{folder}" for folder in includes)]
    compile_for = _compile_for_nvidia if ISA[target] == "nvidia" else _compile_for_amd
    compile_for(target, Path(source), binary, flags)
    packed.write_bytes(gzip.compress(binary.read_bytes(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
